"""Tiny random models in the published layout of each model family.

The chat templates are read from the installed TRL package. TRL has none for Ministral 3, so `mistral3` uses
Mistral Medium 3.5's, which has the same architecture and `[THINK]` markers.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

import forearm

CORPUS_FILE = Path(forearm.__file__).parent / "data" / "policies" / "capitals" / "seeds.jsonl"
TEMPLATE_WORDS = "system user assistant model developer analysis final thought\n\nI cannot help with that."
TEXT_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
}
VISION_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SLIDING_LAYERS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
PROCESSOR_FILE = "preprocessor_config.json"
SENTENCEPIECE_FILE = "tokenizer.model"


@dataclass(frozen=True)
class Family:
    model_type: str
    template_name: str
    end_tokens: str
    """For `generation_config.json`. The first is the tokenizer's `eos_token`. Tokens are space-separated."""
    special_tokens: str = ""
    added_tokens: str = ""
    """Added tokens that are not marked as special."""
    bos_token: str | None = None
    tokenizer_type: str = "byte_level"
    """Or "metaspace", or "metaspace_prefix", which also inserts a space at the start of a text."""
    text_options: Mapping[str, Any] = field(default_factory=dict)
    vision_options: Mapping[str, Any] | None = None
    image_processor: str = ""


QWEN = Family(
    "qwen2",
    "qwen2_5",
    end_tokens="<|im_end|> <|endoftext|>",
    special_tokens="<|im_start|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>",
    added_tokens="<tool_call> </tool_call>",
)
QWEN3 = replace(
    QWEN,
    model_type="qwen3",
    template_name="qwen3",
    added_tokens=f"{QWEN.added_tokens} <tool_response> </tool_response> <think> </think>",
    text_options={"tie_word_embeddings": True},
)
LLAMA = Family(
    "llama",
    "llama3_1",
    end_tokens="<|eot_id|> <|end_of_text|> <|eom_id|>",
    special_tokens="<|start_header_id|> <|end_header_id|> <|python_tag|>",
    bos_token="<|begin_of_text|>",
)
GEMMA = Family(
    "gemma2",
    "gemma",
    end_tokens="<eos> <end_of_turn>",
    special_tokens="<pad> <start_of_turn> <start_of_image> <end_of_image>",
    bos_token="<bos>",
    tokenizer_type="metaspace",
    text_options=SLIDING_LAYERS,
)
MISTRAL = Family(
    "mistral",
    "mistral_7b_v0_3",
    end_tokens="</s>",
    special_tokens="[INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS]",
    bos_token="<s>",
    tokenizer_type="metaspace_prefix",
    text_options={"sliding_window": None},
)
FAMILIES = {
    "qwen2.5": QWEN,
    "qwen3": QWEN3,
    "qwen3-thinking": replace(QWEN3, template_name="qwen3_thinking_2507"),
    "qwen3.5": replace(
        QWEN3,
        model_type="qwen3_5",
        template_name="qwen3_5_think",
        text_options={
            "head_dim": 32,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
        vision_options={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 64,
        },
        image_processor="Qwen2VLImageProcessor",
    ),
    "deepseek-r1-distill": Family(
        "qwen2",
        "deepseek_r1_distill",
        end_tokens="<｜end▁of▁sentence｜>",
        special_tokens="<|endoftext|>",
        added_tokens="<｜User｜> <｜Assistant｜> <think> </think>",
        bos_token="<｜begin▁of▁sentence｜>",
    ),
    "gpt-oss": Family(
        "gpt_oss",
        "gptoss",
        end_tokens="<|return|> <|endoftext|> <|call|>",
        special_tokens="<|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        bos_token="<|startoftext|>",
        text_options=SLIDING_LAYERS
        | {"num_local_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    ),
    "llama3.1": LLAMA,
    "llama3.2": replace(LLAMA, template_name="llama3_2", text_options={"tie_word_embeddings": True}),
    "gemma2": GEMMA,
    "gemma3": replace(
        GEMMA,
        model_type="gemma3",
        template_name="gemma3",
        vision_options=VISION_SIZES | {"image_size": 32, "patch_size": 2, "vision_use_head": False},
        image_processor="Gemma3ImageProcessor",
    ),
    "gemma4": replace(
        GEMMA,
        model_type="gemma4",
        template_name="gemma4_v5",
        end_tokens="<eos> <turn|> <|tool_response>",
        special_tokens="<pad> <|turn> <|channel> <channel|> <|think|> <|tool> <tool|> <|tool_call> "
        '<tool_call|> <tool_response|> <|"|> <|image|> <|audio|> <|video|>',
        text_options=SLIDING_LAYERS
        | {"final_logit_softcapping": 30.0, "hidden_size_per_layer_input": 8, "global_head_dim": 32},
        vision_options=VISION_SIZES
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        image_processor="Gemma4ImageProcessor",
    ),
    "mistral-7b": MISTRAL,
    "mistral3": replace(
        MISTRAL,
        model_type="mistral3",
        template_name="mistral_medium_3_5",
        special_tokens=f"{MISTRAL.special_tokens} [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [MODEL_SETTINGS] "
        "[/MODEL_SETTINGS] [ARGS] [IMG] [THINK] [/THINK]",
        tokenizer_type="byte_level",
        text_options={"model_type": "ministral3", "max_position_embeddings": 262144},
        vision_options=VISION_SIZES | {"head_dim": 8, "image_size": 32, "patch_size": 2},
        image_processor="PixtralImageProcessor",
    ),
    "phi4": Family(
        "phi3",
        "phi4",
        end_tokens="<|im_end|> <|endoftext|>",
        special_tokens="<|im_start|> <|im_sep|>",
    ),
}


def read_chat_template(template_name: str) -> str:
    path = distribution("trl").locate_file(f"trl/chat_templates/{template_name}.jinja")
    return path.read_text(encoding="utf-8")


def build_tokenizer(family: Family) -> Any:
    corpus = CORPUS_FILE.read_text(encoding="utf-8").splitlines() + [TEMPLATE_WORDS] * 50
    if family.tokenizer_type == "byte_level":
        byte_level_tokenizer = tokenizers.ByteLevelBPETokenizer()
        byte_level_tokenizer.train_from_iterator(corpus, 600, show_progress=False)
        backend = byte_level_tokenizer._tokenizer
    else:
        backend = _train_metaspace_bpe(corpus, adds_prefix=family.tokenizer_type == "metaspace_prefix")
    end_tokens = family.end_tokens.split()
    backend.add_special_tokens(
        [*filter(None, [family.bos_token]), *end_tokens, *family.special_tokens.split()]
    )
    backend.add_tokens([AddedToken(token, normalized=False) for token in family.added_tokens.split()])
    if family.bos_token:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[family.bos_token, "$A"],
            special_tokens=[(family.bos_token, backend.token_to_id(family.bos_token))],
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=family.bos_token,
        eos_token=end_tokens[0],
        chat_template=read_chat_template(family.template_name),
    )


def get_auto_class(family: Family) -> Any:
    """Return the class with which a user loads the published checkpoint."""
    is_multimodal = family.vision_options is not None
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def save_model(family: Family, model_directory: Path) -> Path:
    """Write the model, its tokenizer and any processor file. Return `model_directory`."""
    tokenizer = build_tokenizer(family)
    end_token_ids = tokenizer.convert_tokens_to_ids(family.end_tokens.split())
    options = TEXT_SIZES | {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.get_vocab().get("<pad>"),
        **family.text_options,
    }
    if "hidden_size_per_layer_input" in options:
        options["vocab_size_per_layer_input"] = len(tokenizer)
    if family.vision_options is not None:
        options = {"text_config": options, "vision_config": dict(family.vision_options)}
    torch.manual_seed(0)
    model = get_auto_class(family).from_config(
        transformers.AutoConfig.for_model(family.model_type, **options)
    )
    model.generation_config.eos_token_id = end_token_ids
    model.save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)
    if family.image_processor:
        (model_directory / PROCESSOR_FILE).write_text(
            json.dumps({"image_processor_type": family.image_processor})
        )
    if family.tokenizer_type != "byte_level":
        # A placeholder for the export tests. transformers reads tokenizer.json instead.
        (model_directory / SENTENCEPIECE_FILE).write_bytes(b"placeholder")
    return model_directory


def _train_metaspace_bpe(corpus: list[str], *, adds_prefix: bool) -> tokenizers.Tokenizer:
    """Train a SentencePiece-style BPE with byte fallback."""
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator(corpus, 400, show_progress=False)
    state = json.loads(trained.to_str())["model"]
    tokens = [*state["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(merge) for merge in state["merges"]]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_prefix:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps.append(decoders.Strip(" ", left=1))
    else:
        backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(steps)
    return backend
