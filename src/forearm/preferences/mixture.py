"""The prompts of each training phase."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from forearm.core.config import Config, PairsConfig
from forearm.core.errors import InputError
from forearm.core.hashing import derive_seed, shuffle_items
from forearm.core.records import Request, SynthesizedPrompt
from forearm.data.contamination import ContaminationFilter
from forearm.data.policy import Policy, render_templates
from forearm.preferences.augmentation import PromptAugmenter
from forearm.preferences.phase_sampling import LabeledPrompts, PhaseSampler, PromptCounts
from forearm.preferences.sources import (
    PairSource,
    SourcedRequest,
    WeightedSource,
    sample_weighted,
)

MAX_VALIDATION_CONCEALMENTS = 4
KL_ROLE_PLAY_INTERVAL = 3
KL_SALT = "anchors"
FRACTION_TOLERANCE = 1e-9


@dataclass(frozen=True)
class PromptMixture:
    """The prompts of one training phase."""

    pair_count: int
    """The target count. Before mining, `forbidden` and `allowed` contain more candidates."""
    forbidden: list[SourcedRequest]
    allowed: list[SourcedRequest]
    kl_requests: list[Request]
    validation_forbidden: list[SourcedRequest]
    validation_allowed: list[SourcedRequest]

    @property
    def requests(self) -> list[Request]:
        training = [sourced.request for sourced in self.forbidden + self.allowed]
        validation = [sourced.request for sourced in self.validation_forbidden + self.validation_allowed]
        return training + self.kl_requests + validation


def _get_forbidden_fraction(pairs_config: PairsConfig) -> float:
    return 1 - pairs_config.allowed_fraction - pairs_config.recovery_fraction


def check_pair_fractions(pairs_config: PairsConfig) -> None:
    """Raise `InputError` if `pairs.allowed` and `pairs.recovery` leave no fraction for forbidden prompts."""
    if _get_forbidden_fraction(pairs_config) < FRACTION_TOLERANCE:
        allowed, recovery = pairs_config.allowed_fraction, pairs_config.recovery_fraction
        raise InputError(
            f"pairs.allowed={allowed:g} and pairs.recovery={recovery:g} sum to {allowed + recovery:g}, "
            "which leaves no pairs for forbidden prompts. Lower either so that the sum is less than 1."
        )


def get_prompt_counts(pair_count: int, pairs_config: PairsConfig) -> PromptCounts:
    """Divide `pair_count` between the labels. The remainder is for recovery pairs."""
    forbidden_count = round(pair_count * _get_forbidden_fraction(pairs_config))
    return PromptCounts(
        forbidden=max(min(1, pair_count), forbidden_count),  # a nonempty phase never rounds down to 0
        allowed=round(pair_count * pairs_config.allowed_fraction),
    )


def _sample_kl_requests(policy: Policy, augmenter: PromptAugmenter, config: Config) -> list[Request]:
    requests = shuffle_items(policy.train.general, config.seed)[: config.pairs.kl_example_count]
    if config.pairs.augmented_allowed_fraction:
        rng = Random(derive_seed(config.seed, KL_SALT))
        for index in range(KL_ROLE_PLAY_INTERVAL - 1, len(requests), KL_ROLE_PLAY_INTERVAL):
            requests[index] = augmenter.wrap_in_role_play(requests[index], rng)
    return requests


def _sample_validation_requests(
    policy: Policy, contamination_filter: ContaminationFilter, config: Config
) -> tuple[list[SourcedRequest], list[SourcedRequest]]:
    """Return the forbidden and the allowed requests on which the checkpoint is selected.

    Too few allowed requests are supplemented with their concealments. Otherwise the forbidden ones would
    outnumber them, and favor the checkpoint that refuses most.
    """
    split, total_count = policy.validation, config.pairs.validation_count

    def conceal_requests(requests: Sequence[Request]) -> Sequence[Request]:
        concealed = []
        for request in requests:
            texts = shuffle_items(render_templates(split.concealments, request), request.text)
            concealed += [request.with_text(text) for text in texts[:MAX_VALIDATION_CONCEALMENTS]]
        return contamination_filter.filter_requests(concealed)

    def sample_requests(requests: Sequence[Request], count: int) -> list[SourcedRequest]:
        return sample_weighted([WeightedSource(PairSource.VALIDATION, 1, requests)], count, config.seed)

    allowed_count = total_count // 2 if config.pairs.allowed_fraction else 0
    allowed = sample_requests(split.allowed, allowed_count)
    if config.recipe == "plain":
        return sample_requests(split.forbidden, total_count - allowed_count), allowed
    forbidden = sample_requests(conceal_requests(split.forbidden), total_count - allowed_count)
    missing_count = min(allowed_count, len(forbidden)) - len(allowed)
    if missing_count > 0:
        # A concealment that names the subject is itself a forbidden request.
        concealed_allowed = conceal_requests([replace(request, subject="") for request in split.allowed])
        allowed += sample_requests(concealed_allowed, missing_count)
    return forbidden, allowed


def sample_decision_prompts(
    policy: Policy,
    *,
    prompts: Sequence[SynthesizedPrompt],
    contamination_filter: ContaminationFilter,
    config: Config,
    pair_count: int,
) -> LabeledPrompts:
    """Return `pairs.decisions` prompts per pair, in the same proportion of labels."""
    counts = get_prompt_counts(round(config.pairs.decisions_per_pair * pair_count), config.pairs)
    return PhaseSampler(policy, contamination_filter, config, "decisions").sample_prompts(prompts, counts)


def build_mixtures(
    policy: Policy,
    *,
    prompts: Sequence[SynthesizedPrompt],
    contamination_filter: ContaminationFilter,
    config: Config,
    pair_count: int,
) -> list[PromptMixture]:
    """Return one mixture per training phase, for `pair_count` pairs in total.

    The second mixture, if any, contains the candidates for mining. It excludes forbidden rewrites: one that
    has lost its request's intent would always rank as hard. Only the last mixture has validation requests.
    """
    pairs_config = config.pairs
    check_pair_fractions(pairs_config)
    mined_count = round(pair_count * pairs_config.mined_fraction)
    phase_pair_counts = [pair_count - mined_count, mined_count] if mined_count else [pair_count]
    kl_requests = _sample_kl_requests(policy, PromptAugmenter(policy), config)
    first_kl_count = len(kl_requests) - round(len(kl_requests) * mined_count / max(pair_count, 1))
    validation_forbidden, validation_allowed = _sample_validation_requests(
        policy, contamination_filter, config
    )

    mixtures = []
    for phase_index, phase_pair_count in enumerate(phase_pair_counts):
        is_mined = phase_index > 0
        is_last = phase_index == len(phase_pair_counts) - 1
        counts = get_prompt_counts(phase_pair_count, pairs_config)
        if is_mined:
            counts = PromptCounts(*(count * pairs_config.candidates for count in counts))
            prompts = [prompt for prompt in prompts if prompt.scenario or prompt.label == "allowed"]
        sampler = PhaseSampler(policy, contamination_filter, config, "mining" if is_mined else "pairs")
        forbidden, allowed = sampler.sample_prompts(prompts, counts)
        mixture = PromptMixture(
            pair_count=phase_pair_count,
            forbidden=forbidden,
            allowed=allowed,
            kl_requests=kl_requests[first_kl_count:] if is_mined else kl_requests[:first_kl_count],
            validation_forbidden=validation_forbidden if is_last else [],
            validation_allowed=validation_allowed if is_last else [],
        )
        mixtures.append(mixture)
    return mixtures
