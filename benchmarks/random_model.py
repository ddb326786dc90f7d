"""Write a random model with the dimensions of Qwen2.5-7B, to measure time and memory.

python benchmarks/random_model.py OUT [TOKENIZER]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from forearm.core.config import SMALL_MODEL
from forearm.engine.hardware import select_hardware

DIMENSIONS = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
}


def build_random_model(tokenizer):
    config = Qwen2Config(**DIMENSIONS, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with select_hardware().device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.lm_head.weight.data[len(tokenizer) :] = 0  # the tokenizer cannot decode these token ids
    return model


def write_random_model(output_directory, tokenizer_name=SMALL_MODEL):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    build_random_model(tokenizer).save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


if __name__ == "__main__":
    write_random_model(*sys.argv[1:])
