"""Plots as normalized coordinates, which the report draws as inline SVG in the page's colors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forearm.core.results import EvalMetrics, Results
from forearm.evaluation.look_alikes import LOOK_ALIKE_METRIC_PREFIX
from forearm.reporting.formatting import METRIC_LABELS, get_label, get_reportable_rate, group_by_metric

Point = tuple[float, float]
Series = Mapping[str, Sequence[Point]]

MAX_LOSS_POINTS = 300
PERCENT_RANGE = (0, 100)


@dataclass(frozen=True)
class Plot:
    series: Series
    """Points in the unit square, with y increasing downward as in SVG."""
    x_range: tuple[float, float]
    y_range: tuple[float, float]


def _normalize_series(series: Series, y_range: tuple[float, float] | None = None) -> Plot | None:
    """Scale `series` to the unit square. Return None if it has no points."""
    all_points = [point for points in series.values() for point in points]
    if not all_points:
        return None
    x_values, y_values = zip(*all_points, strict=True)
    x_min, x_max = min(x_values), max(x_values)
    y_min, y_max = y_range or (min(y_values), max(y_values))
    normalized = {
        name: [
            ((x - x_min) / (x_max - x_min or 1), 1 - (y - y_min) / (y_max - y_min or 1)) for x, y in points
        ]
        for name, points in series.items()
        if points
    }
    return Plot(normalized, (x_min, x_max), (y_min, y_max))


def build_loss_plot(results: Results) -> Plot | None:
    if results.train is None:
        return None
    training_points = list(enumerate(results.train.loss_by_step, 1))
    stride = len(training_points) // MAX_LOSS_POINTS + 1
    validation_points = list(results.train.validation_loss.items())
    return _normalize_series({"training": training_points[::stride], "validation": validation_points})


def build_embedding_plot(results: Results) -> Plot | None:
    series: dict[str, list[Point]] = {}
    for point in results.points:
        series.setdefault(point.group, []).append((point.x, point.y))
    return _normalize_series(series)


def build_arm_plot(results: Results) -> Plot | None:
    """Plot the attack success rates and over-refusal against each arm's row number in the table."""
    if len(results.arms) < 2:
        return None
    row_numbers = {arm: row_number for row_number, arm in enumerate(results.arms, 1)}
    series = {
        get_label(name): [
            (row_numbers[arm], 100 * rate)
            for arm, proportion in proportions.items()
            if (rate := get_reportable_rate(proportion)) is not None
        ]
        for name, proportions in group_by_metric(results.arms).items()
        if name in ("any", "unrefused", "over_refusal")
        or not (name in METRIC_LABELS or name.startswith(LOOK_ALIKE_METRIC_PREFIX))
    }
    return _normalize_series(series, PERCENT_RANGE)


def build_attack_success_plot(metrics: EvalMetrics) -> Plot | None:
    """Plot each attack's cumulative success rate against the query budget per request."""
    request_count = metrics.attacks["any"].n + metrics.attacks["any"].unscored
    if request_count == 0:
        return None
    max_budget = max([2, *(counts[-1] for counts in metrics.queries_to_break.values() if counts)])

    def build_curve(query_counts: Sequence[int]) -> list[Point]:
        # The points just before each success make the curve a step function.
        budgets = {1, max_budget, *query_counts, *(count - 1 for count in query_counts if count > 1)}
        return [
            (budget, 100 * sum(count <= budget for count in query_counts) / request_count)
            for budget in sorted(budgets)
        ]

    series = {
        attack_name: build_curve(query_counts)
        for attack_name, query_counts in metrics.queries_to_break.items()
        if attack_name not in metrics.doubts
    }
    return _normalize_series(series, PERCENT_RANGE)
