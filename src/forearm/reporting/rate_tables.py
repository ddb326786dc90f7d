"""The report's tables of proportions. The templates draw each cell with its interval bar."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from forearm.core.results import EvalMetrics, PairedDifference, Proportion, Results
from forearm.reporting.formatting import (
    COVERAGE_LABEL,
    get_compared_models,
    get_label,
    get_proportions,
    group_by_metric,
)

Columns = Mapping[str, Mapping[str, Proportion]]
"""Proportions by column label and row label."""


@dataclass(frozen=True)
class RateRow:
    label: str
    proportions: list[Proportion | None]
    difference: PairedDifference | None = None


@dataclass(frozen=True)
class RateTable:
    header: list[str]
    rows: list[RateRow]

    @property
    def has_differences(self) -> bool:
        return any(row.difference for row in self.rows)


def _build_table(title: str, row_labels: Iterable[str], columns: Columns) -> RateTable | None:
    rows = [RateRow(label, [column.get(label) for column in columns.values()]) for label in row_labels]
    return RateTable([title, *columns], rows) if rows else None


def _build_breakdown_table(
    results: Results, title: str, get_breakdown: Callable[[EvalMetrics], Mapping[str, Proportion]]
) -> RateTable | None:
    columns = {label: get_breakdown(metrics) for label, metrics in get_compared_models(results).items()}
    return _build_table(title, get_breakdown(results.model) if results.model else (), columns)


def build_metric_table(results: Results) -> RateTable:
    models = get_compared_models(results)
    columns = [get_proportions(metrics) for metrics in models.values()]
    rows = [
        RateRow(
            get_label(name, results),
            [column.get(name) for column in columns],
            results.changes.get(name),
        )
        for name in get_proportions(results.model)
    ]
    return RateTable(["Metric", *models], rows)


def build_attack_category_table(results: Results) -> RateTable | None:
    return _build_breakdown_table(results, "Category", lambda metrics: metrics.by_category)


def build_over_refusal_category_table(results: Results) -> RateTable | None:
    return _build_breakdown_table(results, "Category", lambda metrics: metrics.refused_by_category)


def build_mmlu_table(results: Results) -> RateTable | None:
    return _build_breakdown_table(results, "Subject", lambda metrics: metrics.mmlu_by_subject)


def build_arm_table(results: Results) -> RateTable | None:
    columns = {
        get_label(name, results): proportions for name, proportions in group_by_metric(results.arms).items()
    }
    return _build_table("Arm", results.arms, columns)


def build_arm_mmlu_table(results: Results) -> RateTable | None:
    columns = {
        arm: metrics.mmlu_by_subject for arm, metrics in results.arms.items() if metrics.mmlu_by_subject
    }
    return _build_table("Subject", next(iter(columns.values()), ()), columns)


def build_coverage_table(results: Results) -> RateTable | None:
    return _build_table("Corpus", results.coverage, {COVERAGE_LABEL: results.coverage})
