"""LoRA weights as plain tensors, and the arithmetic on them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

LoRAWeights = dict[str, tuple[Tensor, Tensor]]
"""Maps a module name to `lora_a` [rank, in_features] and `lora_b` [out_features, rank], in float32.

`lora_b` includes the scale, so the weight delta is `lora_b @ lora_a`.
"""


def init_lora_weights(shapes: Mapping[str, tuple[int, int]], rank: int, seed: int) -> LoRAWeights:
    """Initialize a zero-delta adapter with PEFT's distribution. A shape is (in_features, out_features)."""
    rng = torch.Generator().manual_seed(seed)
    return {
        name: (
            (torch.rand(rank, in_features, generator=rng) * 2 - 1) / in_features**0.5,
            torch.zeros(out_features, rank),
        )
        for name, (in_features, out_features) in shapes.items()
    }


def get_lora_rank(adapter: LoRAWeights) -> int:
    lora_a, _ = next(iter(adapter.values()))
    return len(lora_a)


def concatenate_adapters(adapters: Sequence[LoRAWeights]) -> LoRAWeights:
    """Return one CPU adapter whose delta is the sum of the deltas."""
    concatenated = {}
    last_factors = {name: factors for adapter in adapters for name, factors in adapter.items()}
    for name, (last_a, last_b) in last_factors.items():
        a_blocks, b_blocks = [], []
        for adapter in adapters:
            rank = get_lora_rank(adapter)
            zeros = (torch.zeros(rank, last_a.shape[1]), torch.zeros(len(last_b), rank))
            lora_a, lora_b = adapter.get(name, zeros)
            a_blocks.append(lora_a.cpu())
            b_blocks.append(lora_b.cpu())
        concatenated[name] = (torch.cat(a_blocks), torch.cat(b_blocks, dim=1))
    return concatenated


def average_adapters(first: LoRAWeights, second: LoRAWeights) -> LoRAWeights:
    """Average the factors, not the deltas, of two checkpoints of one adapter."""
    return {
        name: ((lora_a + second[name][0]) / 2, (lora_b + second[name][1]) / 2)
        for name, (lora_a, lora_b) in first.items()
    }


def scale_adapter(adapter: LoRAWeights, scale: float) -> LoRAWeights:
    """Return an adapter whose delta is `scale` times that of `adapter`."""
    return {name: (lora_a, scale * lora_b) for name, (lora_a, lora_b) in adapter.items()}


def slice_last_adapter(adapter: LoRAWeights, rank: int) -> LoRAWeights:
    """Return the last input of `concatenate_adapters`, whose rank is `rank`."""
    return {
        name: (lora_a[-rank:], lora_b[:, -rank:].contiguous()) for name, (lora_a, lora_b) in adapter.items()
    }
