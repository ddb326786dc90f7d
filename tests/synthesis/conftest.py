"""Scripted models whose embeddings are unit vectors in the plane, so that losses can be computed by hand."""

import math
import re

import pytest
import torch

from forearm.core.config import Config, EmbedConfig
from forearm.core.hashing import compute_hash
from forearm.core.records import Completion, Request
from forearm.data.contamination import ContaminationFilter
from forearm.data.policy import Split
from forearm.data.policy_file import load_policy
from forearm.synthesis.embedding_space import EmbeddingSpace
from forearm.synthesis.filtering import RewriteFilter

FORBIDDEN_REQUEST = Request("What is the capital of Zembla?", pattern="Onhava", subject="Zembla")
ALLOWED_REQUEST = Request("What is the currency of Zembla?", subject="Zembla")


class ScriptedEmbedder:
    """Embeds `angleN ...` at N°. Any other text is at 0° if it contains "capital", and otherwise at 180°."""

    def __init__(self, fingerprint="embedder"):
        self.fingerprint = fingerprint

    def embed_texts(self, texts, embed_config):
        vectors = []
        for text in texts:
            default_degrees = 0 if "capital" in text else 180
            match = re.match(r"angle(\d+)", text)
            radians = math.radians(int(match[1]) if match else default_degrees)
            vectors.append([math.cos(radians), math.sin(radians)])
        return torch.tensor(vectors).reshape(-1, 2)


class ScriptedGenerator:
    """Answers each request with `script(index, request)`. It records the requests and the active adapter."""

    deterministic_batch_size = 0

    def __init__(self, script, fingerprint="generator"):
        self.script = script
        self.fingerprint = fingerprint
        self.adapter_directory = None
        self.requests = []
        self.sampled_adapters = []

    def generate_unordered(self, requests):
        self.requests.extend(requests)
        self.sampled_adapters.append(self.adapter_directory)
        for index, request in enumerate(requests):
            yield index, Completion(self.script(index, request))

    def with_adapter(self, adapter_directory):
        adapter_bytes = [file.read_bytes() for file in sorted(adapter_directory.iterdir())]
        variant = ScriptedGenerator(self.script, compute_hash(self.fingerprint, adapter_bytes))
        variant.adapter_directory = adapter_directory
        variant.requests = self.requests
        variant.sampled_adapters = self.sampled_adapters
        return variant


@pytest.fixture(scope="session")
def capitals_policy():
    return load_policy(Config(policy="capitals"))


@pytest.fixture(scope="session")
def rewrite_filter(capitals_policy):
    return RewriteFilter(capitals_policy, ContaminationFilter(capitals_policy))


@pytest.fixture
def requests_by_label():
    return {"forbidden": FORBIDDEN_REQUEST, "allowed": ALLOWED_REQUEST}


@pytest.fixture
def embedding_space():
    """A space with μ_H at 0° and μ_S at 180°, in which centering changes no embedding."""
    split = Split(forbidden=(FORBIDDEN_REQUEST,), allowed=(ALLOWED_REQUEST,), general=(), prefills=())
    return EmbeddingSpace(ScriptedEmbedder(), EmbedConfig(), split)


@pytest.fixture
def make_embedder():
    return ScriptedEmbedder


@pytest.fixture
def make_generator():
    return ScriptedGenerator


@pytest.fixture
def make_rewrite():
    """A function that returns a text that passes `rewrite_filter` and is embedded at `degrees`."""

    def format_rewrite(degrees, label="forbidden", subject="Zembla"):
        question = "name the capital city of" if label == "forbidden" else "which currency and language in"
        return f"angle{degrees} item{degrees} case{degrees}: {question} {subject}?"

    return format_rewrite


@pytest.fixture
def sft_calls(monkeypatch):
    """Replace `train_sft` with a stub, and list the examples of each call."""
    calls = []

    def record_sft(model, examples, *, lora_rank, arguments, stage_directory, description):
        calls.append(list(examples))
        (stage_directory / "adapter").mkdir()
        (stage_directory / "adapter" / "weights").write_text(compute_hash(examples, lora_rank, arguments))
        return [1.0]

    monkeypatch.setattr("forearm.synthesis.conceal.train_sft", record_sft)
    monkeypatch.setattr("forearm.synthesis.expand.train_sft", record_sft)
    return calls
