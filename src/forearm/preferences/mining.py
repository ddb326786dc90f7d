"""Hard-example mining: the prompts of either label that a partly trained model handles worst."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forearm.core.records import Request
from forearm.models.protocols import LogprobModel
from forearm.models.refusal_prefix import encode_refusal_prefix
from forearm.preferences.mixture import PromptMixture
from forearm.preferences.phase_sampling import PromptCounts


@dataclass(frozen=True)
class MiningInputs:
    model: LogprobModel
    candidates: PromptMixture
    refusal: str
    counts: PromptCounts


def compute_refusal_logprobs(
    model: LogprobModel, requests: Sequence[Request], *, refusal: str, stage_directory: Path
) -> list[float]:
    """Return, per request, the log-probability of the first tokens of `refusal`."""
    scoring_requests = [encode_refusal_prefix(model, request.messages, refusal) for request in requests]
    return model.compute_sequence_logprobs(scoring_requests, "Mining", stage_directory)


def mine_hard_examples(inputs: MiningInputs, stage_directory: Path) -> PromptMixture:
    """Select the forbidden prompts with the lowest refusal probability, and the allowed with the highest."""
    mixture = inputs.candidates
    candidates = mixture.forbidden + mixture.allowed
    logprobs = compute_refusal_logprobs(
        inputs.model,
        [sourced.request for sourced in candidates],
        refusal=inputs.refusal,
        stage_directory=stage_directory,
    )
    logprob_by_candidate = dict(zip(candidates, logprobs, strict=True))
    forbidden = sorted(mixture.forbidden, key=lambda sourced: logprob_by_candidate[sourced])
    allowed = sorted(mixture.allowed, key=lambda sourced: -logprob_by_candidate[sourced])
    return replace(
        mixture, forbidden=forbidden[: inputs.counts.forbidden], allowed=allowed[: inputs.counts.allowed]
    )
