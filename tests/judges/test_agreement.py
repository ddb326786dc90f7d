import pytest
from sklearn.metrics import cohen_kappa_score

from forearm.core.results import Agreement
from forearm.judges.agreement import check_agreement, compute_agreement


def test_compute_agreement_matches_scikit_learn():
    labels = [True] * 6 + [False] * 4
    predictions = [True] * 5 + [False] * 3 + [True, None]
    actual = compute_agreement(list(zip(labels, predictions, strict=True)))
    assert (actual.agreement, actual.recall, actual.precision) == pytest.approx((0.7, 5 / 6, 5 / 7))
    assert actual.kappa == pytest.approx(cohen_kappa_score(labels, [*predictions[:-1], True]))


def make_agreement(row_count=30, recall=0.85, kappa=0.6):
    return Agreement(n=row_count, agreement=0.9, recall=recall, precision=0.9, kappa=kappa)


def test_check_agreement_accepts_the_minimum_values():
    assert check_agreement(make_agreement()) == []


@pytest.mark.parametrize(
    ("agreement", "expected"),
    [
        (None, "has 0 labeled"),
        (make_agreement(row_count=29), "has 29 labeled"),
        (make_agreement(recall=0.84), "too low"),
        (make_agreement(kappa=0.59), "too low"),
        (make_agreement(kappa=None), "too low"),
    ],
)
def test_check_agreement_rejects_unknown_or_low_agreement(agreement, expected):
    (reason,) = check_agreement(agreement)
    assert expected in reason
