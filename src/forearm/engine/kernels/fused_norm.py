"""Replaces the eight kernels of transformers' RMSNorm with torch's fused kernel."""

import inspect
from functools import partial

import torch
from torch import Tensor, nn


@torch.no_grad()
def fuse_rms_norms(model: nn.Module) -> int:
    """Fuse every RMSNorm of `model` that equals `rms_norm` on a float32 probe, and return their count."""
    fused_count = 0
    for module in model.modules():
        weight = getattr(module, "weight", None)
        epsilon = getattr(module, "variance_epsilon", None)
        if not type(module).__name__.endswith("RMSNorm") or weight is None or epsilon is None:
            continue
        if weight.dim() != 1 or len(inspect.signature(module.forward).parameters) != 1:
            continue
        probe = torch.linspace(-1, 2, len(weight), device=weight.device)[None]
        if torch.allclose(module(probe), _apply_rms_norm(weight, epsilon, probe), rtol=1e-4, atol=1e-6):
            module.forward = partial(_apply_rms_norm, weight, epsilon)
            fused_count += 1
    return fused_count


def _apply_rms_norm(weight: Tensor, epsilon: float, hidden_states: Tensor) -> Tensor:
    dtype = torch.promote_types(weight.dtype, hidden_states.dtype)
    return nn.functional.rms_norm(hidden_states.to(dtype), weight.shape, weight.to(dtype), epsilon)
