import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from forearm.models.adapter_files import load_adapter


@pytest.fixture
def make_peft_model():
    """A function that returns a PEFT model whose adapter has random, nonzero weights."""

    def make_model(model_directory, **lora_options):
        torch.manual_seed(1)
        options = {"r": 4, "lora_alpha": 4, "target_modules": "all-linear"} | lora_options
        config = peft.LoraConfig(**options, init_lora_weights=False)
        return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_directory), config)

    return make_model


@pytest.fixture
def load_flat_weights():
    """A function that returns the weights of `directory/adapter` as one vector."""

    def load_weights(directory):
        adapter = load_adapter(directory / "adapter")
        return torch.cat([matrix.flatten() for matrices in adapter.values() for matrix in matrices])

    return load_weights


@pytest.fixture
def train_overrides():
    return {
        "dtype": "float32",
        "train.epochs": 2,
        "train.batch_size": 3,
        "train.lora_rank": 4,
        "train.learning_rate": 5e-3,
    }
