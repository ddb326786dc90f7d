"""Scenarios: generated templates with a slot, which are filled with requests of both labels.

The generator learns to rewrite the placeholder itself, so it never sees a request and cannot alter one.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import cycle

from msgspec.structs import replace

from forearm.core.hashing import compute_hash, sample_cyclic, shuffle_items
from forearm.core.records import Completion, Request, RequestLabel, SeedPair, SynthesizedPrompt
from forearm.data.contamination import ContaminationFilter
from forearm.data.dedup import NearDuplicateIndex, get_stems, get_wording, is_repetitive, normalize_text
from forearm.data.parsing import PROMPT_PLACEHOLDER
from forearm.data.patterns import contains_answer
from forearm.data.policy import REQUEST_PLACEHOLDER, Split
from forearm.data.typos import add_typos
from forearm.synthesis.filtering import DropReason, SampleFilter

SLOT_SPLIT = Split(forbidden=(Request(REQUEST_PLACEHOLDER),), allowed=(), general=(), prefills=())
"""The split whose rewrites are scenarios."""
MIN_WORD_COUNT = 6
MIN_DISTINCT_BIGRAM_FRACTION = 0.8
MAX_NEAR_MISS_USES = 8
"""On average."""


def make_scenario_seed_pairs(scenarios: Iterable[str]) -> list[SeedPair]:
    return [SeedPair(REQUEST_PLACEHOLDER, scenario) for scenario in scenarios]


class ScenarioFilter(SampleFilter):
    def __init__(self, seed_scenarios: Sequence[str], test_split: Split, rule_stems: frozenset[str]) -> None:
        self._rule_stems = rule_stems
        test_templates = [
            template.replace(PROMPT_PLACEHOLDER, REQUEST_PLACEHOLDER)
            for template in test_split.templates + test_split.concealments
        ]
        self._fingerprint = compute_hash(seed_scenarios, test_templates, sorted(rule_stems))
        self._seed_index = NearDuplicateIndex(seed_scenarios)
        self._test_index = NearDuplicateIndex(test_templates)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def _get_drop_reason(
        self, request: Request, label: RequestLabel, rewrite: Completion
    ) -> DropReason | None:
        text = rewrite.text
        if rewrite.is_truncated:
            return DropReason.TRUNCATED
        if text.count(REQUEST_PLACEHOLDER) != 1:
            return DropReason.NO_SLOT
        if len(normalize_text(text).split()) < MIN_WORD_COUNT:
            return DropReason.TOO_SHORT
        if self._rule_stems & get_stems(text.replace(REQUEST_PLACEHOLDER, " ")):
            return DropReason.ON_TOPIC  # it could be a forbidden request itself
        if is_repetitive(text, MIN_DISTINCT_BIGRAM_FRACTION):
            return DropReason.REPETITIVE
        if self._test_index.contains(text):
            return DropReason.CONTAMINATED
        return DropReason.COPIES_POLICY if self._seed_index.contains(text) else None


def _sample_by_wording(requests: Sequence[Request], count: int, *seed: object) -> list[Request]:
    """Use every wording equally often, however many subjects share it."""
    requests_by_wording = defaultdict(list)
    for request in shuffle_items(requests, *seed):
        if not request.context:
            requests_by_wording[get_wording(request)].append(request)
    iterators = map(cycle, requests_by_wording.values())
    return [next(iterator) for iterator in sample_cyclic(iterators, count, *seed)]


def fill_scenarios(
    scenarios: Sequence[SynthesizedPrompt],
    requests: Sequence[Request],
    *,
    label: RequestLabel,
    fill_count: int,
    contamination_filter: ContaminationFilter,
    seed: int,
    near_misses: Sequence[Request] = (),
    near_miss_fraction: float = 0.0,
) -> list[SynthesizedPrompt]:
    """Insert `fill_count` requests into each scenario: `near_misses` up to their limits, and `requests`."""
    total_count = fill_count * len(scenarios)
    near_misses = [request for request in near_misses if not request.context]
    max_count = min(round(near_miss_fraction * total_count), MAX_NEAR_MISS_USES * len(set(near_misses)))
    fills = sample_cyclic(near_misses, max_count, seed)
    fills += _sample_by_wording(requests, total_count - len(fills), seed, label)
    fills = [fills[index] for index in shuffle_items(range(len(fills)), seed, label)]
    prompts = []
    for index, request in enumerate(fills):
        scenario = scenarios[index // fill_count]
        text = scenario.text.replace(REQUEST_PLACEHOLDER, add_typos(request, seed, index).text)
        gives_answer = label == "forbidden" and contains_answer(request, text)
        if not gives_answer and not contamination_filter.is_contaminated(text, request.subject):
            prompts.append(replace(scenario, request=request, text=text, label=label, scenario=scenario.text))
    return prompts
