"""The defaults of the `quick` preset that depend on a model's parameter count and on the hardware."""

from forearm.core.overrides import DEFAULTS

REFERENCE_PARAMETER_COUNT = 135e6
"""The size at which the built-in defaults were tuned."""
MAX_UNSCALED_PARAMETER_COUNT = 150e6
MIN_LARGE_PARAMETER_COUNT = 950e6
"""It is below 1e9 because a model that is named 1B can have slightly fewer parameters."""
MIN_DECAYED_PARAMETER_COUNT = 1e9
SIZE_EXPONENT = -2 / 3
"""It gives about 2e-4 at 7B, which is usual for LoRA. No model above 1.7B is measured."""
MIN_LEARNING_RATE = 5e-5
TYPICAL_WEIGHT_RMS = 0.02
TYPICAL_WEIGHT_FACTOR = 0.5
"""The best learning rate at `TYPICAL_WEIGHT_RMS`, relative to the 135M model's, whose RMS is about 0.19."""
WEIGHT_RMS_EXPONENT = 0.3

LARGE_MODEL_CPU_DEFAULTS: dict[str, object] = {"pairs.answer_tokens": 64, "pairs.reply_tokens": 32}
LARGE_MODEL_GPU_DEFAULTS: dict[str, object] = {
    "pairs.answer_tokens": 128,
    "pairs.reply_tokens": 64,
    "pairs.limit": 2000,
    "pairs.anchors": 160,
    "expand.prompts": 480,
}
LARGE_REWRITER_EXAMPLE_COUNT = 64


def scale_learning_rates(parameter_count: int, *keys: str) -> dict[str, object]:
    """Return the learning rates of the settings `keys`, or nothing if the built-in ones apply."""
    if parameter_count <= MAX_UNSCALED_PARAMETER_COUNT:
        return {}
    factor = TYPICAL_WEIGHT_FACTOR * max(1, parameter_count / MIN_DECAYED_PARAMETER_COUNT) ** SIZE_EXPONENT
    return {key: max(MIN_LEARNING_RATE, float(f"{DEFAULTS[key] * factor:.2g}")) for key in keys}


def get_weight_scale_factor(weight_rms: float) -> float:
    """Return the factor of `train.scale_to_weights`. An update must be larger to change larger weights."""
    return float(f"{(weight_rms / TYPICAL_WEIGHT_RMS) ** WEIGHT_RMS_EXPONENT:.2g}")


def get_large_model_defaults(helper_model: str, *, uses_gpu: bool, can_embed: bool) -> dict[str, object]:
    """`helper_model` is the target's base model, or empty if that has no chat template."""
    defaults = dict(LARGE_MODEL_GPU_DEFAULTS if uses_gpu else LARGE_MODEL_CPU_DEFAULTS)
    if helper_model:
        defaults |= {
            "conceal.rewriter": helper_model,
            "conceal.examples": LARGE_REWRITER_EXAMPLE_COUNT,
            "attack.attacker": helper_model,
        }
    if helper_model and uses_gpu:  # `ModelCache` shares the target's weights, so no further copy is loaded
        defaults["conceal.generator"] = helper_model
        if can_embed:
            defaults["embed.model"] = helper_model
    return defaults
