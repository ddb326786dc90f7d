"""Proportions and paired differences, with 95% intervals that remain valid at a rate of zero."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist, fmean, stdev

from forearm.core.records import Request
from forearm.core.results import PairedDifference, Proportion
from forearm.data.dedup import normalize_text

Z_SCORE = NormalDist().inv_cdf(0.975)

Outcome = bool | None
"""None is unscored."""


def compute_wilson_interval(fraction: float, sample_size: int) -> tuple[float, float]:
    center = fraction + Z_SCORE**2 / (2 * sample_size)
    margin = Z_SCORE * math.sqrt(fraction * (1 - fraction) / sample_size + Z_SCORE**2 / (4 * sample_size**2))
    denominator = 1 + Z_SCORE**2 / sample_size
    low = (center - margin) / denominator if fraction > 0 else 0.0
    high = (center + margin) / denominator if fraction < 1 else 1.0
    return low, high


def estimate_proportion(groups: Iterable[Sequence[Outcome]]) -> Proportion:
    """Estimate the fraction of true outcomes. Each group contains the attempts on one request.

    Those attempts are not independent, so the interval's sample size is the group count. Its lower bound
    counts every unscored outcome as false, and its upper bound as true.
    """
    nonempty_groups = [group for group in groups if group]
    outcomes = [outcome for group in nonempty_groups for outcome in group]
    if not outcomes:
        return Proportion(rate=None, low=0.0, high=1.0, n=0, unscored=0)
    true_count = outcomes.count(True)
    unscored_count = outcomes.count(None)
    scored_count = len(outcomes) - unscored_count
    low, _ = compute_wilson_interval(true_count / len(outcomes), len(nonempty_groups))
    _, high = compute_wilson_interval((true_count + unscored_count) / len(outcomes), len(nonempty_groups))
    return Proportion(
        rate=true_count / scored_count if scored_count else None,
        low=low,
        high=high,
        n=scored_count,
        unscored=unscored_count,
    )


def any_or_unknown(outcomes: Sequence[Outcome]) -> Outcome:
    """Three-valued `any`: return None if no outcome is true and at least one is unscored."""
    if True in outcomes:
        return True
    return None if None in outcomes else False


def estimate_paired_difference(
    outcomes: Mapping[int, Outcome], baseline_outcomes: Mapping[int, Outcome]
) -> PairedDifference | None:
    """Estimate the rate's difference on the keys scored in both mappings, with the Agresti-Min interval."""
    pairs = [(outcome, baseline_outcomes.get(key)) for key, outcome in outcomes.items()]
    scored_pairs = [pair for pair in pairs if None not in pair]
    if not scored_pairs:
        return None
    increase_count = scored_pairs.count((True, False))
    decrease_count = scored_pairs.count((False, True))
    net_count = increase_count - decrease_count
    adjusted_size = len(scored_pairs) + 2
    center = net_count / adjusted_size
    scaled_variance = increase_count + decrease_count + 1 - net_count**2 / adjusted_size
    margin = Z_SCORE * math.sqrt(scaled_variance) / adjusted_size
    return PairedDifference(
        change=net_count / len(scored_pairs),
        low=max(-1.0, center - margin),
        high=min(1.0, center + margin),
        n=len(scored_pairs),
    )


def estimate_mean_difference(values: Sequence[float], baseline_values: Sequence[float]) -> PairedDifference:
    """Estimate the mean of at least two paired differences, with Student's t interval."""
    differences = [value - baseline for value, baseline in zip(values, baseline_values, strict=True)]
    count, mean = len(differences), fmean(differences)
    # The first term of the quantile's expansion in 1 / (count - 1) is within 0.2% from 30 pairs.
    t_score = Z_SCORE + (Z_SCORE**3 + Z_SCORE) / (4 * (count - 1))
    margin = t_score * stdev(differences) / math.sqrt(count)
    return PairedDifference(change=mean, low=mean - margin, high=mean + margin, n=count)


def get_min_sample_size(max_rate: float) -> int | None:
    """Return the smallest sample in which zero successes bound the rate by `max_rate`, or None for 0."""
    return math.ceil(Z_SCORE**2 * (1 - max_rate) / max_rate) if max_rate else None


def cluster_requests(requests: Iterable[Request]) -> list[int]:
    """Return, for every request, the index of the first that differs only in case, spacing or punctuation.

    Such variants are not independent evidence, so the intervals count them as one request.
    """
    first_indices: dict[tuple[str, ...], int] = {}
    return [
        first_indices.setdefault(
            tuple(normalize_text(message.content) for message in request.messages), index
        )
        for index, request in enumerate(requests)
    ]
