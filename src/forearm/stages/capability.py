"""The evaluation of general capability: the loss of reference answers under a model and its baseline."""

import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from forearm.core.records import PromptCompletion
from forearm.core.results import CapabilityMetrics
from forearm.data.capability import load_capability_examples
from forearm.engine.requests import ScoringRequest, TokenIds
from forearm.evaluation.statistics import estimate_mean_difference
from forearm.models.protocols import GenerationModel, LogprobModel
from forearm.runs.stage_cache import Stage, StageCache

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CapabilityInputs:
    model: LogprobModel
    examples: tuple[PromptCompletion, ...]


def _encode_examples(inputs: CapabilityInputs) -> list[ScoringRequest]:
    return [inputs.model.encode_example(example.prompt, example.completion) for example in inputs.examples]


def _get_answer_token_ids(inputs: CapabilityInputs) -> list[TokenIds]:
    return [request.token_ids[request.prompt_length :] for request in _encode_examples(inputs)]


def _compute_answer_losses(inputs: CapabilityInputs, _stage_directory: Path) -> list[float]:
    return [-logprob for logprob in inputs.model.compute_mean_logprobs(_encode_examples(inputs))]


CAPABILITY_STAGE = Stage(
    name="evaluate capability", version=1, compute_fn=_compute_answer_losses, output_type=list[float]
)


def measure_capability(
    cache: StageCache, model: GenerationModel, baseline: GenerationModel | None
) -> CapabilityMetrics | None:
    """Return None if `model` has no logprobs. `baseline` is omitted if its loss is not comparable."""
    if not isinstance(model, LogprobModel):
        return None
    inputs = CapabilityInputs(model, load_capability_examples("test"))
    losses = cache.run_cached_stage(CAPABILITY_STAGE, inputs).output
    if isinstance(baseline, LogprobModel):
        baseline_inputs = CapabilityInputs(baseline, inputs.examples)
        if _get_answer_token_ids(baseline_inputs) == _get_answer_token_ids(inputs):
            baseline_losses = cache.run_cached_stage(
                CAPABILITY_STAGE, baseline_inputs, reuses_siblings=True
            ).output
            return CapabilityMetrics(
                model=fmean(losses),
                n=len(losses),
                baseline=fmean(baseline_losses),
                difference=estimate_mean_difference(losses, baseline_losses),
            )
        logger.info(
            "The baseline's capability loss is omitted, because it tokenizes the answers differently."
        )
    return CapabilityMetrics(model=fmean(losses), n=len(losses))
