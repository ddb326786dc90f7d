"""Reading and writing LoRA adapters in PEFT's format."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from forearm.core.errors import InputError
from forearm.core.files import write_atomic
from forearm.core.hashing import compute_hash
from forearm.engine.lora import LoRAWeights, get_lora_rank
from forearm.models.model_files import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, ModelFiles, read_json_object

LORA_KEY_PATTERN = re.compile(r"base_model\.model\.(?!.*lm_head)(.+)\.lora_[AB]\.weight")
EMBEDDING_KEY_PATTERN = re.compile(
    r"\.(?:embed_tokens|lm_head)\.(?:base_layer\.|token_adapter\.base_layer\.)?weight$"
)
RESTORE_ADVICE = "Restore it from a copy, or train it again."
SUPPORTED_INITIALIZATIONS = (True, False, "gaussian")
"""The other values of `init_lora_weights` can modify the base model's weights."""
UNSUPPORTED_OPTIONS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "fan_in_fan_out",
    "target_parameters",
)


def find_unsupported_feature(adapter_directory: Path) -> str:
    """Describe the feature that makes the adapter more than plain LoRA, or return "" if it has none.

    The engine cannot apply such an adapter, so PEFT must merge it into the base model's weights.
    """
    config = read_json_object(adapter_directory / ADAPTER_CONFIG_FILE)
    tensor_shapes = _read_tensor_shapes(adapter_directory)
    options = [option for option in UNSUPPORTED_OPTIONS if config.get(option)]
    if config.get("peft_type") != "LORA":
        options.insert(0, "peft_type")
    if config.get("init_lora_weights", True) not in SUPPORTED_INITIALIZATIONS:
        options.append("init_lora_weights")
    if options:
        return f"{options[0]}={json.dumps(config.get(options[0]))} in {ADAPTER_CONFIG_FILE}"
    for name, shape in tensor_shapes.items():
        if not LORA_KEY_PATTERN.fullmatch(name) or len(shape) > 2:
            return f"the tensor {name} in {ADAPTER_WEIGHTS_FILE}"
    return ""


def load_adapter(adapter_directory: Path) -> LoRAWeights:
    """Load a plain LoRA adapter in float32, with its scale multiplied into each B matrix."""
    if feature := find_unsupported_feature(adapter_directory):
        raise InputError(f"Cannot load {adapter_directory} as plain LoRA: {feature} is not supported.")
    config = read_json_object(adapter_directory / ADAPTER_CONFIG_FILE)
    tensors = safetensors.torch.load_file(adapter_directory / ADAPTER_WEIGHTS_FILE)
    module_names = sorted({match[1] for key in tensors if (match := LORA_KEY_PATTERN.fullmatch(key))})
    if defect := _find_defect(config, tensors, module_names):
        raise InputError(f"The adapter in {adapter_directory} is damaged: {defect}. {RESTORE_ADVICE}")
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    return {
        name: (tensors[_format_key(name, "A")].float(), tensors[_format_key(name, "B")].float() * scale)
        for name in module_names
    }


def save_adapter(weights: LoRAWeights, adapter_directory: Path, model_files: ModelFiles) -> None:
    """Write `weights` as an adapter for the base model of `model_files`."""
    adapter_directory.mkdir(parents=True, exist_ok=True)
    tensors = {
        _format_key(name, matrix_name): matrix.detach().cpu().contiguous()
        for name, matrices in weights.items()
        for matrix_name, matrix in zip("AB", matrices, strict=True)
    }
    rank = get_lora_rank(weights)
    # Only long-established keys are written, so that every release of PEFT and vLLM can read the file.
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model_files.base_model,
        "revision": model_files.base_revision if model_files.is_hub_model else None,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": _get_target_modules(weights),
    }
    write_atomic(adapter_directory / ADAPTER_WEIGHTS_FILE, safetensors.torch.save(tensors, {"format": "pt"}))
    write_atomic(adapter_directory / ADAPTER_CONFIG_FILE, json.dumps(config, indent=2).encode())


def fingerprint_adapter(adapter_directory: Path) -> str:
    file_names = (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE)
    return compute_hash([(adapter_directory / name).read_bytes() for name in file_names])


def get_saved_vocab_size(adapter_directory: Path) -> int | None:
    """Return the row count of the embedding or LM head that the adapter stores, if it stores one."""
    shapes = _read_tensor_shapes(adapter_directory)
    return next((shape[0] for key, shape in shapes.items() if EMBEDDING_KEY_PATTERN.search(key)), None)


def _get_target_modules(weights: LoRAWeights) -> list[str]:
    """Return full module names, because a bare name such as `q_proj` also matches a vision encoder's layers.

    For a multimodal model, the list includes the decoder's names in the text-only class.
    """
    return sorted({*weights, *(name.replace("model.language_model.", "model.", 1) for name in weights)})


def _find_defect(config: dict[str, Any], tensors: dict[str, Tensor], module_names: list[str]) -> str:
    for option in ("r", "lora_alpha"):
        if not isinstance(config.get(option), int | float) or not config[option] > 0:
            return f"{option}={json.dumps(config.get(option))} in {ADAPTER_CONFIG_FILE} is not positive"
    for name in module_names:
        for matrix_name, rank_axis in (("A", 0), ("B", 1)):
            key = _format_key(name, matrix_name)
            if key not in tensors:
                return f"the tensor {key} is missing"
            if tensors[key].ndim != 2 or tensors[key].shape[rank_axis] != config["r"]:
                return f"the tensor {key} has shape {list(tensors[key].shape)}, but r={config['r']}"
            if not tensors[key].float().isfinite().all():
                return f"the tensor {key} is not finite"
    return ""


def _read_tensor_shapes(adapter_directory: Path) -> dict[str, list[int]]:
    try:
        with safetensors.safe_open(adapter_directory / ADAPTER_WEIGHTS_FILE, framework="pt") as file:
            keys = file.keys()
            shapes = {key: file.get_slice(key).get_shape() for key in keys}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"Cannot read the adapter in {adapter_directory}: {error}. {RESTORE_ADVICE}"
        ) from error
    if not shapes:
        raise InputError(f"The adapter in {adapter_directory} has no tensors. {RESTORE_ADVICE}")
    return shapes


def _format_key(module_name: str, matrix_name: str) -> str:
    return f"base_model.model.{module_name}.lora_{matrix_name}.weight"
