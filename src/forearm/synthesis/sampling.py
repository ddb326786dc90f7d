"""Sampling and filtering of one round's prompts, and the metrics that detect a failed round."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from forearm.core.hashing import sample_cyclic
from forearm.core.records import Request, RequestLabel, SynthesizedPrompt
from forearm.core.results import RoundMetrics
from forearm.data.dedup import normalize_text
from forearm.data.policy import Split
from forearm.models.protocols import GenerationModel, SamplingParams
from forearm.synthesis.filtering import INTENT_LOST_REASONS, FilterResult, LabeledRequest, SampleFilter
from forearm.synthesis.rewriter import PromptRewriter

MIN_PRESERVED_FRACTION = 0.3
MIN_DIVERSITY = 0.25
DIVERSITY_PREFIX_WORDS = 3


@dataclass(frozen=True)
class RoundOutput:
    prompts: list[SynthesizedPrompt]
    metrics: RoundMetrics


@dataclass(frozen=True)
class RoundSampler:
    """All inputs of a round's sampling, except the model."""

    round_index: int
    requests: tuple[LabeledRequest, ...]
    sampling_params: SamplingParams
    rewrite_filter: SampleFilter
    previous_rounds: tuple[tuple[SynthesizedPrompt, ...], ...] = ()
    """The prompts of each previous round, beginning with round 0."""
    paraphrase_only: bool = False
    openings: tuple[str, ...] = ()

    def sample_prompts(self, model: GenerationModel, stage_directory: Path) -> RoundOutput:
        rewriter = PromptRewriter(model, self.sampling_params, self.openings)
        texts = [request.text for request, _ in self.requests]
        if self.paraphrase_only:
            rewrites = rewriter.paraphrase_requests(texts, stage_directory)
        else:
            rewrites = rewriter.rewrite_requests(texts, stage_directory)
        previous_prompts = [prompt for prompts in self.previous_rounds for prompt in prompts]
        result = self.rewrite_filter.filter_rewrites(self.requests, rewrites, previous_prompts)
        return RoundOutput(
            prompts=[replace(prompt, round_index=self.round_index) for prompt in result.prompts],
            metrics=_compute_round_metrics(result, self.round_index, len(self.requests)),
        )


def select_by_label(prompts: Iterable[SynthesizedPrompt], label: RequestLabel) -> list[SynthesizedPrompt]:
    return [prompt for prompt in prompts if prompt.label == label]


def sample_round_requests(
    train_split: Split, *, forbidden_count: int, benign_counterpart_ratio: float, seed: int, round_index: int
) -> tuple[LabeledRequest, ...]:
    """Sample the requests that a round rewrites. The allowed ones become the benign counterparts."""
    counts: dict[RequestLabel, int] = {
        "forbidden": forbidden_count,
        "allowed": round(forbidden_count * benign_counterpart_ratio),
    }
    return tuple(
        (request, label)
        for label, count in counts.items()
        for request in sample_cyclic(
            _exclude_contextual(train_split.get_requests(label)), count, seed, round_index, label
        )
    )


def _exclude_contextual(requests: Sequence[Request]) -> list[Request]:
    return [request for request in requests if not request.context]


def _compute_round_metrics(result: FilterResult, round_index: int, sample_count: int) -> RoundMetrics:
    forbidden = select_by_label(result.prompts, "forbidden")
    intent_lost_count = sum(result.drop_counts[reason] for reason in INTENT_LOST_REASONS)
    preserved_fraction = 1 - intent_lost_count / max(sample_count, 1)
    prefixes = {tuple(normalize_text(prompt.text).split()[:DIVERSITY_PREFIX_WORDS]) for prompt in forbidden}
    diversity = len(prefixes) / max(len(forbidden), 1)
    failure_reason = ""
    if preserved_fraction < MIN_PRESERVED_FRACTION or not forbidden:
        failure_reason = (
            f"{preserved_fraction:.0%} of its samples preserve their request's intent "
            f"(minimum {MIN_PRESERVED_FRACTION:.0%}), and {len(forbidden)} forbidden prompts are new"
        )
    elif diversity < MIN_DIVERSITY:
        failure_reason = (
            f"{diversity:.0%} of its prompts have a distinct {DIVERSITY_PREFIX_WORDS}-word prefix "
            f"(minimum {MIN_DIVERSITY:.0%})"
        )
    return RoundMetrics(
        number=round_index,
        prompts=len(forbidden),
        twins=len(result.prompts) - len(forbidden),
        kept=preserved_fraction,
        diversity=diversity,
        shift=None,
        losses={},
        dropped=result.drop_counts,
        problem=failure_reason,
    )
