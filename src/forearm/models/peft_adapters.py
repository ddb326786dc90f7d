"""Application of an adapter with PEFT, checked so that it cannot silently have no effect or a wrong one."""

__lazy_modules__ = ["peft"]

import re
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn

from forearm.core.errors import InputError
from forearm.engine.hardware import is_oom_error
from forearm.engine.module_names import get_decoder_name
from forearm.models.adapter_files import RESTORE_ADVICE, get_saved_vocab_size
from forearm.models.model_files import get_first_line

PROBE_TOKEN_IDS = tuple(range(11, 43))
MAX_RELATIVE_ERROR = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
"""By dtype, the relative error of logits that rounding can cause."""
MAX_CAUSE_LENGTH = 300
DUPLICATE_KEY_PATTERN = re.compile(r"\.(?:modules_to_save|original_module)\.")
"""PEFT saves a resized embedding under further keys, which it does not load."""
MISMATCH_ADVICE = "Check base_model_name_or_path and target_modules in its adapter_config.json."


def load_peft_model(model: Any, adapter_directory: Path, *, maps_keys: bool = True) -> Any:
    """Wrap `model` with the adapter. Every saved tensor must be used, and none may be missing.

    With `maps_keys`, an adapter that was saved from the text-only class applies to a multimodal `model`.
    """
    vocab_size = get_saved_vocab_size(adapter_directory)
    if vocab_size and vocab_size != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    key_mapping = None
    if maps_keys and (decoder_name := get_decoder_name(model)).endswith(".language_model"):
        key_mapping = {r"^(?:language_model\.)?model\.(?=layers\.|embed_tokens\.)": f"{decoder_name}."}
    options: dict[str, Any] = {"key_mapping": key_mapping, "strict_adapter_check": "ignore"}
    failure = f"PEFT cannot apply the adapter {adapter_directory} to {type(model).__name__}"
    try:
        peft_model = peft.PeftModel.from_pretrained(model, adapter_directory, **options)
        # Only `load_adapter` returns the unmatched keys.
        load_result = peft_model.load_adapter(adapter_directory, "default", torch_device="cpu", **options)
    except Exception as error:  # PEFT has no common exception class for unusable files.
        if is_oom_error(error):
            raise
        cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH]
        raise InputError(f"{failure}: {cause}. {MISMATCH_ADVICE}") from error
    unexpected_keys = [key for key in load_result.unexpected_keys if not DUPLICATE_KEY_PATTERN.search(key)]
    if unmatched_keys := [*unexpected_keys, *load_result.missing_keys]:
        raise InputError(
            f"{failure}: {len(unexpected_keys)} tensors match no layer and "
            f"{len(load_result.missing_keys)} are missing, such as {unmatched_keys[0]}. {MISMATCH_ADVICE}"
        )
    if not all(
        parameter.isfinite().all() for key, parameter in peft_model.named_parameters() if ".default" in key
    ):
        raise InputError(f"The adapter in {adapter_directory} has non-finite weights. {RESTORE_ADVICE}")
    return peft_model.eval()


def load_merged_model(model: Any, adapter_directory: Path) -> Any:
    """Merge the adapter into the unquantized `model`, and check that merging preserves its logits."""
    peft_model = load_peft_model(model, adapter_directory)
    expected_logits = compute_probe_logits(peft_model)
    _untie_adapted_embeddings(model)
    try:
        merged_model = peft_model.merge_and_unload()
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise InputError(
            f"PEFT cannot merge the adapter {adapter_directory}: {get_first_line(error)}. "
            "Serve it, and evaluate it through an endpoint."
        ) from error
    relative_error = compute_relative_error(compute_probe_logits(merged_model), expected_logits)
    if not relative_error <= MAX_RELATIVE_ERROR[merged_model.dtype]:  # The negation also rejects NaN.
        raise InputError(
            f"Merging the adapter {adapter_directory} changes its logits by {relative_error:.1%} in "
            f"{merged_model.dtype}. Set dtype=float32, or serve it and evaluate it through an endpoint."
        )
    return merged_model


@torch.no_grad()
def compute_probe_logits(model: Any, token_ids: tuple[int, ...] = PROBE_TOKEN_IDS) -> Tensor:
    """Return a transformers model's logits for `token_ids`, as [tokens, vocab_size] on the CPU."""
    logits: Tensor = model(input_ids=torch.tensor([token_ids], device=model.device), use_cache=False).logits
    return logits[0, -len(token_ids) :].float().cpu()


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def _untie_adapted_embeddings(model: Any) -> None:
    """Give the LM head its own weight, so that merging into it or into the embedding changes only one."""
    embedding, lm_head = model.get_input_embeddings(), model.get_output_embeddings()
    if not any(hasattr(module, "base_layer") for module in (embedding, lm_head)):
        return
    linear = getattr(lm_head, "base_layer", lm_head)
    if isinstance(linear, nn.Linear):
        linear.weight = nn.Parameter(linear.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
