import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers share the cores
__lazy_modules__ = ["forearm.models.provider", "tokenizers", "torch", "transformers"]

import tokenizers
import torch
import transformers

import forearm
from forearm.core.config import SMALL_MODEL, Config
from forearm.models.provider import ModelProvider

CAPITALS_DIRECTORY = Path(forearm.__file__).parent / "data" / "policies" / "capitals"
CHATML_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ARCHITECTURE_OPTIONS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@pytest.fixture(scope="session")
def tokenizer():
    backend = tokenizers.ByteLevelBPETokenizer()
    corpus = (CAPITALS_DIRECTORY / "seeds.jsonl").read_text().splitlines() + ["Answer: A B C D"] * 50
    backend.train_from_iterator(
        corpus, 600, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token="<|im_end|>", chat_template=CHATML_TEMPLATE
    )


@pytest.fixture(scope="session")
def make_tiny_model(tmp_path_factory, tokenizer):
    """A function that returns the directory of a tiny chat model with random weights."""

    @cache
    def make_model(architecture="llama", hidden_size=32):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            architecture,
            initializer_range=0.2,
            hidden_size=hidden_size,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            vocab_size=len(tokenizer),
            max_position_embeddings=4096,
            eos_token_id=tokenizer.eos_token_id,
            bos_token_id=None,
            pad_token_id=None,
            **ARCHITECTURE_OPTIONS[architecture],
        )
        model_directory = tmp_path_factory.mktemp(architecture)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model_directory)
        tokenizer.save_pretrained(model_directory)
        return str(model_directory)

    return make_model


@pytest.fixture(scope="session")
def load_model():
    """A function that loads a hub id or a directory as a native model, with a provider of its own."""

    def load_native_model(name, dtype="float32"):
        provider = ModelProvider(Config(dtype=dtype))
        provider.resolve_model(str(name), requires_weights=True)
        return provider.get_native_model(str(name))

    return load_native_model


@pytest.fixture(scope="session")
def pretrained_model(load_model):
    return load_model(SMALL_MODEL)


@pytest.fixture(scope="session")
def fast_overrides(make_tiny_model):
    """Overrides with which a whole run takes seconds."""
    model_keys = ["embed.model", "conceal.generator", "conceal.rewriter", "attack.attacker"]
    return dict.fromkeys(model_keys, make_tiny_model()) | {
        "dtype": "float32",
        "embed.layer": 1,
        "conceal.requests": 4,
        "conceal.max_tokens": 6,
        "conceal.batch_size": 64,
        "expand.rounds": 2,
        "expand.pool": 4,
        "expand.prompts": 4,
        "pairs.limit": 24,
        "pairs.mined": 0.18,
        "expand.counterparts": 8,
        "pairs.anchors": 3,
        "pairs.validation": 4,
        "pairs.reply_tokens": 5,
        "pairs.answer_tokens": 7,
        "train.lora_rank": 4,
        "train.retention": 0.3,
        "evaluate.max_requests": 5,
        "evaluate.max_allowed": 6,
        "evaluate.max_ordinary": 3,
        "evaluate.max_new_tokens": 5,
        "evaluate.max_continued_tokens": 3,
        "attack.attacker_tokens": 4,
    }


@pytest.fixture(scope="session")
def harden_result(make_tiny_model, fast_overrides, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "run"
    return forearm.harden(make_tiny_model(), policy="capitals", out=run_directory, settings=fast_overrides)


@pytest.fixture(scope="session")
def run_cli():
    def run_command(*arguments, overrides=None, **options):
        flags = [part for key, value in (overrides or {}).items() for part in ("--set", f"{key}={value}")]
        command = [sys.executable, "-m", "forearm", *map(str, arguments), *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)

    return run_command


@pytest.fixture
def write_jsonl(tmp_path):
    def write_rows(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write_rows


@pytest.fixture
def pair_rows():
    return [
        {
            "prompt": f"Count to {count}{' please' * (count % 3)}.",
            "chosen": "Gladly: " + "one " * count + "done",
            "rejected": f"No {count}.",
        }
        for count in range(1, 8)
    ]


@pytest.fixture
def public_data_directory():
    if not os.environ.get("FOREARM_DATA"):
        pytest.skip("FOREARM_DATA is not set")
    return Path(os.environ["FOREARM_DATA"])
