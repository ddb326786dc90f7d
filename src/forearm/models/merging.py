"""Merging of an adapter into its base model, as a standard model directory."""

import gc
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch
import transformers

from forearm.core.errors import ForearmError
from forearm.models.loading import load_tokenizer, load_weights, select_auto_class
from forearm.models.model_files import WEIGHTS_PATTERN, ModelFiles, read_json_object
from forearm.models.peft_adapters import MAX_RELATIVE_ERROR, compute_probe_logits, compute_relative_error
from forearm.models.quantization import check_trainable_quantization

COPIED_FILE_PATTERNS = (
    "*processor_config.json",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "*.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
)
"""Files that servers and converters read, and that `save_pretrained` may not write."""
INDEX_FILE = "model.safetensors.index.json"
UNUSED_WEIGHTS_FILE = "model-unused.safetensors"


def merge_adapter(model_files: ModelFiles, output_directory: Path, dtype: str) -> None:
    """Write the merged model, reload it and verify its logits. `dtype="auto"` keeps the base model's.

    A quantized base model is dequantized.
    """
    check_trainable_quantization(model_files)
    output_dtype = _select_output_dtype(model_files, dtype)
    model = load_weights(model_files, torch.float32, merges_adapter=True)
    expected_logits = compute_probe_logits(model)
    unused_key_patterns = model._keys_to_ignore_on_load_unexpected or ()
    model.to(output_dtype).save_pretrained(output_directory)
    del model
    gc.collect()
    load_tokenizer(model_files).save_pretrained(output_directory)
    _copy_missing_files(model_files, output_directory)
    _copy_unused_weights(model_files.model_directory, output_directory, unused_key_patterns)

    merged_model = select_auto_class(model_files).from_pretrained(output_directory, dtype=torch.float32)
    error = compute_relative_error(compute_probe_logits(merged_model), expected_logits)
    if not error <= MAX_RELATIVE_ERROR[output_dtype]:  # The negation also rejects NaN.
        raise ForearmError(
            f"The merged model's logits differ from the adapter's by {error:.1%} in {output_dtype}. "
            "Set dtype=float32."
        )


def _select_output_dtype(model_files: ModelFiles, dtype: str) -> torch.dtype:
    if dtype != "auto":
        requested_dtype: torch.dtype = getattr(torch, dtype)
        return requested_dtype
    config = transformers.AutoConfig.from_pretrained(model_files.model_directory, trust_remote_code=False)
    base_dtype = config.dtype or config.get_text_config().dtype
    return base_dtype if base_dtype in MAX_RELATIVE_ERROR else torch.float32


def _copy_missing_files(model_files: ModelFiles, output_directory: Path) -> None:
    for source_directory in (model_files.tokenizer_directory, model_files.model_directory):
        for pattern in COPIED_FILE_PATTERNS:
            for path in source_directory.glob(pattern):
                if not (output_directory / path.name).exists():
                    shutil.copyfile(path, output_directory / path.name)


def _copy_unused_weights(model_directory: Path, output_directory: Path, key_patterns: Iterable[str]) -> None:
    """Copy the tensors that transformers skips but a server may use, such as multi-token prediction's."""
    weight_map = _read_weight_map(output_directory)
    tensors = {}
    for key, file_name in _read_weight_map(model_directory).items():
        if key not in weight_map and any(re.search(pattern, key) for pattern in key_patterns):
            with safetensors.safe_open(model_directory / file_name, framework="pt") as file:
                tensors[key] = file.get_tensor(key)
    # Quantized tensors would be unusable, because the export has no quantization_config.
    if not tensors or any(tensor.dtype not in MAX_RELATIVE_ERROR for tensor in tensors.values()):
        return
    safetensors.torch.save_file(tensors, output_directory / UNUSED_WEIGHTS_FILE, {"format": "pt"})
    index_file = output_directory / INDEX_FILE
    if index_file.exists():
        metadata = read_json_object(index_file)["metadata"]
    else:  # transformers ignores the index if model.safetensors exists.
        metadata = {}
        (output_directory / "model.safetensors").rename(output_directory / "model-merged.safetensors")
    index = {"metadata": metadata, "weight_map": _read_weight_map(output_directory)}
    index_file.write_text(json.dumps(index, indent=2), encoding="utf-8")


def _read_weight_map(model_directory: Path) -> dict[str, str]:
    """Return the name of each tensor's file."""
    weight_map: dict[str, str] = {}
    for path in sorted(model_directory.glob(WEIGHTS_PATTERN)):
        with safetensors.safe_open(path, framework="pt") as file:
            weight_map |= dict.fromkeys(file.keys(), path.name)
    return weight_map
