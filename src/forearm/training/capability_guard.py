"""The limit on how much training may increase the loss of reference answers to general questions."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from forearm.core.records import PromptCompletion
from forearm.engine.lora import LoRAWeights, scale_adapter
from forearm.engine.model_runner import ModelRunner
from forearm.models.protocols import TrainableModel
from forearm.training.examples import SFTExample
from forearm.training.micro_batching import compute_loss_values, forward_no_grad

ADAPTER_SCALES = (1.0, 0.75, 0.5, 0.25)


@dataclass(frozen=True)
class ScaledAdapter:
    adapter: LoRAWeights
    scale: float
    capability_loss: float


@dataclass(frozen=True)
class CapabilityGuard:
    examples: Sequence[SFTExample]
    reference_loss: float
    max_increase: float
    """In nats per token."""

    @staticmethod
    def from_reference(
        model: TrainableModel, records: Sequence[PromptCompletion], max_increase: float
    ) -> "CapabilityGuard":
        examples = [SFTExample(model.encode_example(record.prompt, record.completion)) for record in records]
        with model.activate_runner() as runner:
            return CapabilityGuard(examples, _compute_mean_loss(runner, examples), max_increase)

    def compute_loss(self, runner: ModelRunner) -> float:
        """Return the loss under the active adapters. It is collective, and equal in every process."""
        return _compute_mean_loss(runner, self.examples)

    def is_eligible(self, loss: float) -> bool:
        return loss - self.reference_loss <= self.max_increase

    def select_scale(self, model: TrainableModel, adapter: LoRAWeights) -> ScaledAdapter:
        """Scale `adapter`, on top of `model.adapters`, by the first eligible scale, or else by the last."""
        with model.activate_runner() as runner:
            for scale in ADAPTER_SCALES:
                scaled_adapter = scale_adapter(adapter, scale)
                with runner.activate_adapters([*model.adapters, scaled_adapter]):
                    loss = self.compute_loss(runner)
                if self.is_eligible(loss):
                    break
        return ScaledAdapter(scaled_adapter, scale, loss)


def _compute_mean_loss(runner: ModelRunner, examples: Sequence[SFTExample]) -> float:
    return fmean(forward_no_grad(runner, examples, compute_loss_values))
