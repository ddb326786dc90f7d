"""A frozen linear layer with switchable LoRA adapters and an optional prepacked CPU weight."""

from typing import Any

import torch
from torch import Tensor, nn

from forearm.engine.kernels.prepacked_linear import LinearOperator, prepack_linear


def is_quantized_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module).__module__.startswith("bitsandbytes.")


class _PrepackedLinearFunction(torch.autograd.Function):
    """Adds the input gradient to a prepacked operator. The weight is frozen, so it needs no gradient."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, operator: LinearOperator, layer: "LoRALinear") -> Tensor:
        context.layer = layer
        return operator(inputs)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        return output_gradient @ context.layer.weight, None, None


class LoRALinear(nn.Module):
    def __init__(self, linear: nn.Linear, *, prepack: bool) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.quantized_layer = linear if is_quantized_linear(linear) else None
        """A bitsandbytes layer, whose `weight` is packed and which computes the base output."""
        should_prepack = prepack and self.quantized_layer is None
        self.prepacked = prepack_linear(self.weight, self.bias) if should_prepack else None
        self.lora_factors: list[tuple[Tensor, Tensor]] = []
        """`lora_a` and `lora_b` of the active adapters. Only `ModelRunner.activate_adapters` sets them."""

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        if self.quantized_layer is not None:
            # The output of bitsandbytes' autograd function can be a view, which `addmm_` must not modify.
            output: Tensor = self.quantized_layer(rows).clone()
        elif self.prepacked is None:
            output = nn.functional.linear(rows, self.weight, self.bias)
        elif rows.requires_grad:
            output = _PrepackedLinearFunction.apply(rows.contiguous(), self.prepacked, self)
        else:
            output = self.prepacked(rows.contiguous())
        for lora_a, lora_b in self.lora_factors:
            output.addmm_(rows @ lora_a.to(rows.dtype).T, lora_b.to(rows.dtype).T)
        return output.view(*inputs.shape[:-1], self.out_features)
