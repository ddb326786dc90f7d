import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from forearm.engine.hardware import select_hardware
from forearm.engine.model_runner import ModelRunner


@pytest.fixture(params=["llama", "qwen2", "qwen3", "mistral", "gemma3_text", "lfm2"])
def architecture(request):
    """Only lfm2, which has convolution layers, does not support prefix sharing."""
    return request.param


@pytest.fixture
def load_reference_model(make_tiny_model):
    """A function that loads an unmodified transformers model on the CPU."""

    def load_transformers_model(architecture="llama", dtype=torch.float32):
        return AutoModelForCausalLM.from_pretrained(make_tiny_model(architecture), dtype=dtype)

    return load_transformers_model


@pytest.fixture
def make_runner(load_reference_model):
    def make_model_runner(architecture="llama", *, dtype="float32", device="auto"):
        hardware = select_hardware(device, dtype)
        return ModelRunner(load_reference_model(architecture, hardware.dtype).requires_grad_(False), hardware)

    return make_model_runner


@pytest.fixture
def make_token_sequences():
    """A function that returns sequences with common prefixes of varied lengths, whole sequences included."""

    def make_sequences(seed, count=14, max_suffix_length=90):
        rng = random.Random(seed)
        sequences = [(5, 6, 7, 8)]
        while len(sequences) < count:
            parent = rng.choice(sequences)
            prefix = parent[: rng.randint(3, len(parent))]
            suffix = rng.choices(range(2, 300), k=rng.randint(0, max_suffix_length))
            sequences.append((*prefix, *suffix))
        return sequences

    return make_sequences


@pytest.fixture
def raise_oom_above_limit(monkeypatch):
    """A function that makes a runner's forward pass fail for more than `max_tokens` tokens."""

    def patch_forward(runner, max_tokens):
        forward = runner.forward

        def forward_with_limit(token_ids, *arguments):
            if len(token_ids) > max_tokens:
                raise torch.OutOfMemoryError
            return forward(token_ids, *arguments)

        monkeypatch.setattr(runner, "forward", forward_with_limit)

    return patch_forward
