"""Quantized checkpoints: which can be trained, and how they are loaded and dequantized."""

from typing import Any

import torch
import transformers

from forearm.core.errors import InputError
from forearm.models.model_files import ModelFiles, read_json_object

BITSANDBYTES = "bitsandbytes"
DEQUANTIZED_METHODS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
"""The configuration class of each method whose kernels have no backward pass. It is dequantized on load."""
TRAINABLE_METHODS = (BITSANDBYTES, *DEQUANTIZED_METHODS)
UNQUANTIZED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def get_quantization_method(model_files: ModelFiles) -> str:
    """Return the checkpoint's `quant_method`, or "" if it is not quantized."""
    config = read_json_object(model_files.model_directory / "config.json")
    options = config.get("quantization_config") or (config.get("text_config") or {}).get(
        "quantization_config"
    )
    if not options:
        return ""
    if options.get("load_in_4bit") or options.get("load_in_8bit"):
        return BITSANDBYTES
    return str(options.get("quant_method", "unknown"))


def check_trainable_quantization(model_files: ModelFiles) -> None:
    method = get_quantization_method(model_files)
    if method and method not in TRAINABLE_METHODS:
        raise InputError(
            f"Cannot train {model_files.base_model}: the quantization quant_method={method} in config.json "
            "is not supported. Pass the unquantized checkpoint, or one that is quantized with bitsandbytes."
        )


def get_quantization_options(
    model_files: ModelFiles, dtype: torch.dtype, *, device: torch.device, quantizes: bool
) -> dict[str, Any]:
    """Return the arguments for `from_pretrained`. `quantizes` converts an unquantized checkpoint to NF4."""
    method = get_quantization_method(model_files)
    if method in DEQUANTIZED_METHODS:
        return {"quantization_config": getattr(transformers, DEQUANTIZED_METHODS[method])(dequantize=True)}
    if method:
        return {"device_map": {"": device}}
    if not quantizes:
        return {}
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": config, "device_map": {"": device}}


def cast_unquantized_parameters(model: Any, dtype: torch.dtype) -> None:
    """Apply `dtype`, which transformers ignores for the tensors of a quantized checkpoint."""
    float32_names = set(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        float32_names.update(model._keep_in_fp32_modules or ())
    for name, parameter in model.named_parameters():
        is_unquantized = type(parameter) is torch.nn.Parameter and parameter.dtype in UNQUANTIZED_DTYPES
        if is_unquantized and not any(float32_name in name for float32_name in float32_names):
            parameter.data = parameter.data.to(dtype)


def configure_4bit_layers(model: Any, dtype: torch.dtype) -> None:
    """Make the bitsandbytes 4-bit layers of `model` compute in `dtype`, and keep them differentiable."""
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            module.compute_dtype = dtype
            # Otherwise the first forward pass repacks the weight for a CPU kernel with no backward pass.
            module.support_avx512bf16_for_cpu = False


def dequantize_model(model: Any, dtype: torch.dtype) -> Any:
    """Return `model` with its bitsandbytes layers in `dtype`. Requantizing would lose a merged delta."""
    if getattr(model, "quantization_method", None) != BITSANDBYTES:
        return model
    return model.dequantize(dtype=dtype).requires_grad_(False)
