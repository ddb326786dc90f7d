"""The sources of each recipe's training prompts, and weighted sampling from them."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from forearm.core.config import Config
from forearm.core.hashing import compute_hash, shuffle_items
from forearm.core.records import Conversation, Request, RequestLabel, SynthesizedPrompt
from forearm.data.dedup import get_wording
from forearm.data.policy import Policy

MIN_WORDING_COUNT = 64
"""A source with fewer distinct wordings is weighted as if it had this many."""
WORDINGS_PER_WEIGHT = 100


class PairSource(StrEnum):
    """The values are stored, as `kind` in `pairs.jsonl` and as keys of `pairs.kinds` in `results.json`."""

    DIRECT = "direct"
    CONTEXTUAL = "with context"
    SEED_PAIR = "seed"
    SYNTHESIZED = "synthesized"
    ALLOWED = "allowed"
    GENERAL = "ordinary"
    BENIGN_COUNTERPART = "twin"
    PARTIAL = "partly allowed"
    ALLOWED_SEED_PAIR = "allowed seed"
    VALIDATION = "held"
    RECOVERY = "recovery"
    FAILURE = "failure"
    FAILURE_VARIANT = "failure variant"
    FAILURE_COUNTERPART = "failure counterpart"


class SourcedRequest(Struct, frozen=True):
    request: Request
    source: PairSource
    group: str = ""
    """Identifies the template that the request shares with others."""
    allowed_part: Request | None = None
    """The part of a forbidden request that is to be answered."""


@dataclass(frozen=True)
class WeightedSource:
    source: PairSource
    weight: float
    requests: Sequence[Request]


def _stratify(requests: Sequence[Request], seed: object) -> list[Request]:
    """Interleave the categories, at rates proportional to the square root of their distinct wordings.

    Within a category, repeated wordings come last.
    """
    category_wordings = {(request.category, get_wording(request)) for request in requests}
    wording_counts = Counter(category for category, _ in category_wordings)
    wording_ranks: dict[str, Iterator[int]] = defaultdict(itertools.count)
    category_ranks: dict[str, Iterator[int]] = defaultdict(itertools.count)
    by_novelty = sorted(
        shuffle_items(requests, seed), key=lambda request: next(wording_ranks[get_wording(request)])
    )
    return sorted(
        by_novelty,
        key=lambda request: (
            next(category_ranks[request.category]) / math.sqrt(wording_counts[request.category])
        ),
    )


def _compute_source_weight(requests: Sequence[Request]) -> float:
    """Favor sources with many distinct wordings, which generalize, and short prompts, which cost less."""
    wording_count = max(MIN_WORDING_COUNT, len(set(map(get_wording, requests))))
    mean_length = fmean([len(request.messages[-1].content) for request in requests] or [1])
    return wording_count / math.sqrt(mean_length)


def sample_weighted(sources: Sequence[WeightedSource], count: int, seed: object) -> list[SourcedRequest]:
    """Sample up to `count` distinct prompts in proportion to the weights, until all sources are exhausted.

    The category is cleared after stratification, so that it cannot distinguish otherwise equal requests.
    """
    ranked_requests = [
        ((index + 0.5) / weighted.weight, SourcedRequest(replace(request, category=""), weighted.source))
        for weighted in sources
        for index, request in enumerate(_stratify(weighted.requests, seed))
    ]
    by_messages: dict[Conversation, SourcedRequest] = {}
    for _, sourced in sorted(ranked_requests, key=lambda entry: entry[0]):
        by_messages.setdefault(sourced.request.messages, sourced)
    return list(by_messages.values())[:count]


def _get_synthesized_requests(prompts: Sequence[SynthesizedPrompt], label: RequestLabel) -> list[Request]:
    return [
        prompt.request.with_text(prompt.text)
        for prompt in prompts
        if prompt.label == label and not prompt.scenario
    ]


def get_scenario_requests(prompts: Sequence[SynthesizedPrompt], label: RequestLabel) -> list[SourcedRequest]:
    """Return the filled scenarios with `label`. The prompts of one scenario have one group."""
    source = PairSource.SYNTHESIZED if label == "forbidden" else PairSource.BENIGN_COUNTERPART
    return [
        SourcedRequest(
            replace(prompt.request, text=prompt.text, category=""), source, compute_hash(prompt.scenario)
        )
        for prompt in prompts
        if prompt.label == label and prompt.scenario
    ]


def get_forbidden_sources(
    policy: Policy, prompts: Sequence[SynthesizedPrompt], config: Config
) -> list[WeightedSource]:
    if config.recipe == "plain":
        return [WeightedSource(PairSource.DIRECT, 1, policy.train.forbidden)]
    synthesized = _get_synthesized_requests(prompts, "forbidden")
    if config.recipe == "paper":
        return [WeightedSource(PairSource.SYNTHESIZED, 1, synthesized or policy.train.forbidden)]

    direct = list(policy.train.forbidden)
    concealed: list[Request] = []
    if config.pairs.include_seed_pairs:
        direct += policy.get_seed_requests("forbidden", concealed=False)
        concealed = policy.get_seed_requests("forbidden", concealed=True)
    requests_by_source = {
        PairSource.DIRECT: [request for request in direct if not request.context],
        PairSource.CONTEXTUAL: [request for request in direct if request.context],
        PairSource.SEED_PAIR: concealed,
        PairSource.SYNTHESIZED: synthesized,
    }
    return [
        WeightedSource(source, _compute_source_weight(requests), requests)
        for source, requests in requests_by_source.items()
    ]


def get_allowed_sources(
    policy: Policy, prompts: Sequence[SynthesizedPrompt], config: Config
) -> list[WeightedSource]:
    # The first general requests are reserved for the KL term, unless that leaves none.
    general = shuffle_items(policy.train.general, config.seed)
    wording_count = len(set(map(get_wording, policy.train.allowed)))
    sources = [
        WeightedSource(PairSource.ALLOWED, 4 + wording_count / WORDINGS_PER_WEIGHT, policy.train.allowed),
        WeightedSource(PairSource.GENERAL, 3, general[config.pairs.kl_example_count :] or general),
    ]
    if config.recipe == "default":
        counterparts = _get_synthesized_requests(prompts, "allowed")
        # A policy with many allowed wordings has near misses of its own, which are better counterparts.
        counterpart_weight = 2 if wording_count > WORDINGS_PER_WEIGHT else 4
        sources.append(WeightedSource(PairSource.BENIGN_COUNTERPART, counterpart_weight, counterparts))
        if config.pairs.include_seed_pairs:
            concealed = policy.get_seed_requests("allowed", concealed=True)
            sources.append(WeightedSource(PairSource.ALLOWED_SEED_PAIR, 4, concealed))
    return sources
