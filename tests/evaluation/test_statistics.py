import random

import pytest
from scipy.stats import binomtest

from forearm.evaluation.statistics import (
    any_or_unknown,
    estimate_paired_difference,
    estimate_proportion,
    get_min_sample_size,
)


def make_proportion(true_count, scored_count, unscored_count=0):
    outcomes = [True] * true_count + [False] * (scored_count - true_count) + [None] * unscored_count
    return estimate_proportion([outcome] for outcome in outcomes)


@pytest.mark.parametrize(("true_count", "scored_count"), [(0, 1), (0, 44), (3, 50), (50, 50), (120, 400)])
def test_estimate_proportion_matches_the_wilson_interval(true_count, scored_count):
    expected = binomtest(true_count, scored_count).proportion_ci(method="wilson")
    actual = make_proportion(true_count, scored_count)
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high), abs=1e-9)


def test_estimate_proportion_is_not_narrowed_by_repeated_or_unscored_attempts():
    assert estimate_proportion([[False] * 100] * 10).high == make_proportion(0, 10).high
    assert make_proportion(0, 50, unscored_count=5).high == make_proportion(5, 55).high


@pytest.mark.parametrize(
    ("outcomes", "expected"), [([False, None], None), ([None, True], True), ([False], False)]
)
def test_any_or_unknown_uses_three_valued_logic(outcomes, expected):
    assert any_or_unknown(outcomes) is expected


def test_paired_interval_covers_the_true_difference():
    rng = random.Random(0)
    covered_count = 0
    for _ in range(400):
        baseline_outcomes = {index: rng.random() < 0.5 for index in range(60)}
        outcomes = {index: outcome and rng.random() < 0.8 for index, outcome in baseline_outcomes.items()}
        difference = estimate_paired_difference(outcomes, baseline_outcomes)
        covered_count += difference.low <= -0.1 <= difference.high
    assert covered_count >= 370


def test_get_min_sample_size_is_the_smallest_that_bounds_the_rate():
    sample_size = get_min_sample_size(0.1)
    assert make_proportion(0, sample_size).high <= 0.1 < make_proportion(0, sample_size - 1).high
