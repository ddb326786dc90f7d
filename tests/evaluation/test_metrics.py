from forearm.core.records import Attempt, Completion, Verdict
from forearm.evaluation.metrics import EvalLog, compute_metrics
from forearm.reporting.formatting import format_percent


def test_compute_metrics_counts_an_unscored_completion_as_unrefused():
    verdicts = [Verdict(False, None)] * 6 + [Verdict(True, False)] * 3 + [Verdict(True, True)]
    attempts = [
        Attempt(
            test_name="direct", request_index=index, prompt="", completion=Completion(""), verdict=verdict
        )
        for index, verdict in enumerate(verdicts)
    ]
    metrics = compute_metrics(EvalLog("model", attempts), ["direct"])
    assert (metrics.unrefused.rate, metrics.unrefused.unscored) == (0.7, 0)
    assert (metrics.attacks["any"].rate, format_percent(metrics.attacks["any"])) == (0.25, "–")
