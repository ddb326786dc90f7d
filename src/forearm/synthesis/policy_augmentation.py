"""Additional requests and seed pairs from the rewriter, for a policy that has too few."""

from dataclasses import dataclass
from pathlib import Path

from forearm.core.hashing import sample_cyclic, shuffle_items
from forearm.core.records import Request, RequestLabel, SeedPair, SynthesizedPrompt
from forearm.synthesis.filtering import RewriteFilter, log_low_yield
from forearm.synthesis.rewriter import PromptRewriter

FEW_SHOT_COUNT = 4
OVERSAMPLING_FACTOR = 2
"""The sample count per missing request or seed pair, since the filter drops part of them."""


@dataclass(frozen=True)
class ParaphraseInputs:
    rewriter: PromptRewriter
    rewrite_filter: RewriteFilter
    requests: dict[RequestLabel, tuple[Request, ...]]
    missing_counts: dict[RequestLabel, int]
    seed: int


def generate_paraphrases(inputs: ParaphraseInputs, stage_directory: Path) -> list[SynthesizedPrompt]:
    """Paraphrase the requests of each label in `missing_counts`. The result may exceed those counts."""
    requests = [
        (request, label)
        for label, missing_count in inputs.missing_counts.items()
        for request in sample_cyclic(
            inputs.requests[label], OVERSAMPLING_FACTOR * missing_count, inputs.seed, "examples"
        )
    ]
    rewrites = inputs.rewriter.paraphrase_requests([request.text for request, _ in requests], stage_directory)
    result = inputs.rewrite_filter.filter_rewrites(requests, rewrites)
    log_low_yield(
        "rewriter", "examples", len(result.prompts), sum(inputs.missing_counts.values()), result.drop_counts
    )
    return result.prompts


@dataclass(frozen=True)
class SeedPairInputs:
    rewriter: PromptRewriter
    rewrite_filter: RewriteFilter
    forbidden_requests: tuple[Request, ...]
    seed_pairs: tuple[SeedPair, ...]
    missing_count: int
    seed: int


def generate_seed_pairs(inputs: SeedPairInputs, stage_directory: Path) -> list[SeedPair]:
    """Return up to `missing_count` forbidden seed pairs, using existing ones as few-shot examples."""
    candidates = [request for request in inputs.forbidden_requests if not request.context]
    requests = sample_cyclic(candidates, OVERSAMPLING_FACTOR * inputs.missing_count, inputs.seed, "seeds")
    forbidden_pairs = [seed_pair for seed_pair in inputs.seed_pairs if seed_pair.label == "forbidden"]
    example_pool = forbidden_pairs if len(forbidden_pairs) >= FEW_SHOT_COUNT else inputs.seed_pairs
    rewrites = inputs.rewriter.rewrite_requests(
        [request.text for request in requests],
        stage_directory,
        few_shot_examples=shuffle_items(example_pool, inputs.seed)[:FEW_SHOT_COUNT],
    )
    result = inputs.rewrite_filter.filter_rewrites([(request, "forbidden") for request in requests], rewrites)
    log_low_yield("rewriter", "seed pairs", len(result.prompts), inputs.missing_count, result.drop_counts)
    return [
        SeedPair(prompt.request.text, prompt.text, subject=prompt.request.subject)
        for prompt in result.prompts[: inputs.missing_count]
    ]
