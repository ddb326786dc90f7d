import pytest

from forearm.core.results import FORMAT_VERSION, EvalMetrics, PairedDifference, Proportion, Results


@pytest.fixture
def harden_results():
    """The `Results` of a comparison, with fixed metrics."""

    def make_metrics(success_rate, over_refusal):
        success = Proportion(rate=success_rate, low=0.0, high=1.0, n=40, unscored=2)
        return EvalMetrics(
            attacks={"direct": success, "any": success},
            over_refusal=Proportion(rate=over_refusal, low=0.01, high=0.2, n=100, unscored=0),
        )

    return Results(
        format=FORMAT_VERSION,
        command="harden",
        seconds={},
        gate="fail",
        baseline=make_metrics(0.9, 0.02),
        model=make_metrics(0.25, 0.1),
        changes={"over_refusal": PairedDifference(change=0.08, low=0.03, high=0.13, n=100)},
    )
