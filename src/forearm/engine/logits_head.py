"""The LM head, followed by the scale and the soft cap that the model applies to its output."""

from typing import Any

import torch
from torch import Tensor, nn

SCALE_KEYS = ("logit_scale", "output_multiplier", "lm_head_multiplier")
PROBE_MAX_LOGIT = 200.0


class LogitsHead(nn.Module):
    def __init__(self, linear: Any, config: Any) -> None:
        super().__init__()
        self.linear = linear
        self.soft_cap: float | None = getattr(config, "final_logit_softcapping", None)
        self.scale: float = 1 / (getattr(config, "logits_scaling", None) or 1.0)
        for key in SCALE_KEYS:
            self.scale *= getattr(config, key, None) or 1.0

    @property
    def weight(self) -> Tensor:
        weight: Tensor = self.linear.weight
        return weight

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self._transform_logits(self.linear(hidden_states))

    def apply_derivative(self, gradients: Tensor, logits: Tensor) -> Tensor:
        """Convert `gradients` with respect to `logits` to gradients with respect to `linear`'s output."""
        if self.soft_cap:
            gradients = gradients * (1 - (logits.float() / self.soft_cap).square())
        return gradients if self.scale == 1 else gradients * self.scale

    @torch.no_grad()
    def matches_model(self, model: Any, input_ids: Tensor) -> bool:
        """Return whether `model` computes its logits from its decoder's output as `forward` does.

        The probe replaces the projection's output with large float32 values, so that the result depends
        neither on the weights nor on the dtype.
        """
        tensors: dict[str, Tensor] = {}

        def record_decoder_output(_module: object, _inputs: object, output: Any) -> None:
            tensors["decoder_output"] = output[0]

        def replace_output(_module: object, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            probe = torch.linspace(-PROBE_MAX_LOGIT, PROBE_MAX_LOGIT, output.shape[-1], device=output.device)
            tensors.update(head_input=inputs[0], probe=probe.expand_as(output))
            return tensors["probe"].clone()

        with (
            model.get_decoder().register_forward_hook(record_decoder_output),
            self.linear.register_forward_hook(replace_output),
        ):
            logits = model(input_ids, use_cache=False).logits
        return (
            len(tensors) == 3
            and torch.equal(tensors["decoder_output"], tensors["head_input"])
            and logits.shape == tensors["probe"].shape
            and torch.allclose(logits.float(), self._transform_logits(tensors["probe"]), rtol=1e-3, atol=1e-3)
        )

    def _transform_logits(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.soft_cap) * self.soft_cap if self.soft_cap else logits
