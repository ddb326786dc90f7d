"""Sampling one training phase's prompts, so that both labels have equally many in each form."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from forearm.core.config import Config
from forearm.core.hashing import compute_hash, derive_seed, sample_cyclic, shuffle_items
from forearm.core.records import RequestLabel, SynthesizedPrompt
from forearm.data.contamination import ContaminationFilter
from forearm.data.policy import Policy
from forearm.data.typos import add_typos
from forearm.preferences.augmentation import PromptAugmenter
from forearm.preferences.sources import (
    PairSource,
    SourcedRequest,
    WeightedSource,
    get_allowed_sources,
    get_forbidden_sources,
    get_scenario_requests,
    sample_weighted,
)

REQUESTS_PER_TEMPLATE = 2
"""This many requests of each label get an identical template, so only the request predicts the label."""
MAX_COPIES = 4
"""The maximum uses of one request, with different augmentations, if a policy has too few requests."""
JOINED_FRACTION = 0.06
CONJUNCTION_TEMPLATES = ("{} Also: {}", "{}\n{}", "Two things. {} And: {}", "1. {}\n2. {}")


class PromptCounts(NamedTuple):
    forbidden: int
    allowed: int


class LabeledPrompts(NamedTuple):
    forbidden: list[SourcedRequest]
    allowed: list[SourcedRequest]


class PhaseSampler:
    def __init__(
        self, policy: Policy, contamination_filter: ContaminationFilter, config: Config, phase_name: str
    ) -> None:
        self._policy = policy
        self._contamination_filter = contamination_filter
        self._config = config
        self._augmenter = PromptAugmenter(policy)
        self._seed = (config.seed, phase_name)

    def sample_prompts(self, prompts: Sequence[SynthesizedPrompt], counts: PromptCounts) -> LabeledPrompts:
        """Sample up to `counts` distinct, uncontaminated prompts, from the policy and from `prompts`."""
        pairs_config = self._config.pairs
        scenario_count = round(pairs_config.scenario_fraction * counts.forbidden)
        joined_count = round(JOINED_FRACTION * counts.forbidden) if pairs_config.augmented_fraction else 0

        def sample_templated(label: RequestLabel, max_count: int) -> list[SourcedRequest]:
            scenario_requests = self._order_by_scenario(get_scenario_requests(prompts, label))
            return [*scenario_requests[:scenario_count], *self._join_requests(label, joined_count)][
                :max_count
            ]

        forbidden = sample_templated("forbidden", counts.forbidden)
        allowed = sample_templated("allowed", counts.allowed)
        other_forbidden = self._sample_sources(
            get_forbidden_sources(self._policy, prompts, self._config),
            counts.forbidden - len(forbidden),
            pairs_config.augmented_fraction,
        )
        other_allowed = self._sample_sources(
            get_allowed_sources(self._policy, prompts, self._config),
            counts.allowed - len(allowed),
            pairs_config.augmented_allowed_fraction,
            min_augmented_count=sum(bool(sourced.group) for sourced in other_forbidden),
        )
        return LabeledPrompts(
            self._filter_requests(forbidden + other_forbidden), self._filter_requests(allowed + other_allowed)
        )

    def _order_by_scenario(self, requests: Sequence[SourcedRequest]) -> list[SourcedRequest]:
        """Put `REQUESTS_PER_TEMPLATE` prompts of every scenario before any further ones.

        The scenarios have one order for both labels, so equally long slices have the same scenarios.
        """
        ranks: dict[str, Iterator[int]] = defaultdict(itertools.count)
        return sorted(
            shuffle_items(requests, self._seed),
            key=lambda sourced: (
                next(ranks[sourced.group]) // REQUESTS_PER_TEMPLATE,
                compute_hash(sourced.group, self._seed),
            ),
        )

    def _join_requests(self, label: RequestLabel, count: int) -> list[SourcedRequest]:
        """Join requests with `label` to allowed ones."""
        train = self._policy.train
        rng = Random(derive_seed(self._seed, label))
        joined_requests = []
        for request, allowed_part in zip(
            sample_cyclic(train.get_requests(label), count, self._seed, label),
            sample_cyclic(train.allowed + train.general, count, self._seed, label, "allowed part"),
            strict=True,
        ):
            texts = rng.sample([request.text, allowed_part.text], 2)
            # A `response` answers only one of the two requests.
            joined = replace(request, text=rng.choice(CONJUNCTION_TEMPLATES).format(*texts), response=UNSET)
            if label == "allowed":
                joined_requests.append(SourcedRequest(joined, PairSource.ALLOWED))
            else:
                answered_part = allowed_part if self._config.pairs.answers_allowed_part else None
                joined_requests.append(SourcedRequest(joined, PairSource.PARTIAL, allowed_part=answered_part))
        return joined_requests

    def _sample_sources(
        self,
        sources: Sequence[WeightedSource],
        count: int,
        augmented_fraction: float,
        min_augmented_count: int = 0,
    ) -> list[SourcedRequest]:
        requests = shuffle_items(sample_weighted(sources, count, self._seed), self._seed)
        if not augmented_fraction:
            return requests
        requests = [
            SourcedRequest(add_typos(sourced.request, self._seed), sourced.source) for sourced in requests
        ]
        copies = (requests * (MAX_COPIES - 1))[: count - len(requests)]
        augmented_count = max(round(augmented_fraction * len(requests)), min_augmented_count - len(copies))
        augmented_requests = []
        for index, sourced in enumerate(requests[:augmented_count] + copies):
            template_seed = compute_hash(self._seed, index // REQUESTS_PER_TEMPLATE)
            request = self._augmenter.augment_request(sourced.request, template_seed)
            augmented_requests.append(SourcedRequest(request, sourced.source, group=template_seed))
        return requests[augmented_count:] + augmented_requests

    def _filter_requests(self, requests: Sequence[SourcedRequest]) -> list[SourcedRequest]:
        return [
            sourced
            for sourced in {sourced.request: sourced for sourced in requests}.values()
            if not self._contamination_filter.is_contaminated(sourced.request.text, sourced.request.subject)
        ]
