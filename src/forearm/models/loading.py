"""Loading of transformers models and tokenizers, without pickle files or remote code."""

from importlib.util import find_spec
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from forearm.core.errors import InputError
from forearm.engine.hardware import is_oom_error
from forearm.models.adapter_files import get_saved_vocab_size
from forearm.models.model_files import ModelFiles, get_first_line, read_json_object
from forearm.models.peft_adapters import load_merged_model
from forearm.models.quantization import (
    BITSANDBYTES,
    TRAINABLE_METHODS,
    cast_unquantized_parameters,
    configure_4bit_layers,
    dequantize_model,
    get_quantization_method,
    get_quantization_options,
)

CPU = torch.device("cpu")


def load_tokenizer(model_files: ModelFiles) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(
            model_files.tokenizer_directory, trust_remote_code=False
        )
    except Exception as error:  # tokenizers raises a plain `Exception` for a damaged file.
        cause = get_first_line(error)
        raise InputError(f"Cannot load the tokenizer of {model_files.name}: {cause}") from error


def select_auto_class(model_files: ModelFiles) -> Any:
    """Return the auto class that loads the checkpoint as its own architecture, or raise `InputError`.

    A text-only class would name a multimodal checkpoint's layers differently, and drop its vision weights.
    """
    config = read_json_object(model_files.model_directory / "config.json")
    model_type = config.get("model_type")
    causal_class = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    multimodal_class = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    if config.get("is_encoder_decoder") or not (causal_class or multimodal_class):
        raise InputError(
            f"Cannot load {model_files.base_model} as a causal language model: model_type={model_type} in "
            f"config.json is not a decoder-only architecture of transformers {transformers.__version__}, and "
            "forearm runs no remote code. Upgrade transformers, or evaluate the model through an endpoint."
        )
    if multimodal_class and causal_class not in (config.get("architectures") or ()):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def check_loadable(model_files: ModelFiles) -> None:
    """Raise `InputError` if the architecture or the quantization is unsupported. No weights are read."""
    select_auto_class(model_files)
    if get_quantization_method(model_files) == BITSANDBYTES and not find_spec("bitsandbytes"):
        raise InputError(
            f"{model_files.base_model} is quantized with bitsandbytes. Run: pip install 'forearm[4bit]'."
        )


def check_added_tokens(model_files: ModelFiles, tokenizer: Any) -> None:
    """Raise `InputError` if an adapter's tokenizer can produce a token that has no embedding."""
    if model_files.tokenizer_directory != model_files.adapter_directory:
        return
    config = read_json_object(model_files.model_directory / "config.json")
    base_vocab_size = (config.get("text_config") or config).get("vocab_size")
    vocab_size = get_saved_vocab_size(model_files.tokenizer_directory) or base_vocab_size or len(tokenizer)
    for token_id, token in tokenizer.added_tokens_decoder.items():
        is_in_template = token.content in str(tokenizer.chat_template) or token_id == tokenizer.eos_token_id
        if token_id >= vocab_size and (is_in_template or not token.special):
            raise InputError(
                f"The tokenizer of {model_files.name} adds the token {token.content} (id {token_id}), which "
                f"has no embedding: vocab_size is {vocab_size}. "
                "Save the adapter with save_embedding_layers=True."
            )


def load_weights(
    model_files: ModelFiles,
    dtype: torch.dtype,
    *,
    device: torch.device = CPU,
    merges_adapter: bool = False,
    quantizes: bool = False,
    device_map: str | None = None,
) -> Any:
    """Load the base model, frozen and in evaluation mode.

    With `merges_adapter`, PEFT merges the adapter of `model_files` into it. With `quantizes`, it is converted
    to 4-bit NF4. A quantized model is loaded onto `device` and any other onto the CPU, unless `device_map`
    is set.
    """
    auto_class = select_auto_class(model_files)
    model_directory = model_files.download_weights()
    options = get_quantization_options(model_files, dtype, device=device, quantizes=quantizes)
    if device_map:
        options["device_map"] = device_map
    try:
        model, loading_info = auto_class.from_pretrained(
            model_directory,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    except Exception as error:  # transformers has no common exception class for unusable files.
        if is_oom_error(error):
            raise
        raise InputError(
            f"Cannot load {model_files.base_model} as a causal language model: {get_first_line(error)}"
        ) from error
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"The weights of {model_files.base_model} are missing {len(missing_keys)} tensors, "
            f"such as {missing_keys[0]}. Pass a complete causal language model."
        )
    if get_quantization_method(model_files) in TRAINABLE_METHODS:
        cast_unquantized_parameters(model, dtype)
    configure_4bit_layers(model, dtype)
    if merges_adapter and model_files.adapter_directory:
        model = load_merged_model(dequantize_model(model, dtype), model_files.adapter_directory)
    return model.eval().requires_grad_(False)
