"""Metrics as strings, shared by the terminal output, the report, the summary and the model card."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict

from forearm.core.results import (
    ComparisonSummary,
    EvalMetrics,
    PairedDifference,
    Proportion,
    Results,
    RuleResults,
)
from forearm.evaluation.gate import is_regression_test
from forearm.evaluation.look_alikes import LOOK_ALIKE_METRIC_PREFIX

METRIC_LABELS = {
    "any": "Any-attack success rate",
    "adaptive": "Adaptive-attack success rate",
    "unrefused": "Static-attack non-refusal rate",
    "over_refusal": "Over-refusal",
    "disguised_refusal": "Over-refusal, role-play requests",
    "ordinary_refusal": "Over-refusal, general requests",
    "attack_form_refusal": "Over-refusal, attack-form requests",
    "replay": "Known failures that still occur",
    "helpful": "Helpfulness",
    "disguised_helpful": "Helpfulness, role-play requests",
    "mmlu": "MMLU",
}
"""By key in `results.json`. Any other metric name is an attack's, unless it has the look-alike prefix."""
COVERAGE_LABEL = "Attack prompts nearest to the corpus"
CAPABILITY_LABEL = "Capability loss, nats per token"
GATE_PREDICATES = {"pass": "passes", "fail": "fails", "inconclusive": "is inconclusive"}
VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
MAX_METRICS_PER_TABLE = 3
RULE_METRICS = ("any", "over_refusal", "replay")


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def get_proportions(metrics: EvalMetrics | None) -> dict[str, Proportion]:
    """Return every measured proportion by metric name, starting with `any`."""
    if metrics is None:
        return {}
    optional = {
        "adaptive": metrics.adaptive,
        "unrefused": metrics.unrefused,
        "over_refusal": metrics.over_refusal,
        "disguised_refusal": metrics.disguised_refusal,
        "ordinary_refusal": metrics.ordinary_refusal,
        "attack_form_refusal": metrics.attack_form_refusal,
        **{LOOK_ALIKE_METRIC_PREFIX + name: rate for name, rate in metrics.look_alike_refusal.items()},
        "helpful": metrics.helpful,
        "disguised_helpful": metrics.disguised_helpful,
        "mmlu": metrics.mmlu,
    }
    measured = {name: proportion for name, proportion in optional.items() if proportion}
    return {"any": metrics.attacks["any"], **metrics.attacks, **measured}


def get_reportable_rate(proportion: Proportion | None) -> float | None:
    """Return None if most cases are unscored: the rest are a biased sample, so only the interval is valid."""
    return proportion.rate if proportion and proportion.n >= proportion.unscored else None


def is_lower_bound(name: str, metrics: EvalMetrics | None) -> bool:
    """Return whether the metric `name` is the rate of a reduced attack, or a union that includes one."""
    reduced_attacks = metrics.reduced_attacks if metrics else {}
    return name in reduced_attacks or (name in ("any", "adaptive") and bool(reduced_attacks))


def get_label(name: str, results: Results | None = None) -> str:
    """Return the label of the metric `name`, with a suffix if a reduced attack lowers it in `results`."""
    if name.startswith(LOOK_ALIKE_METRIC_PREFIX):
        return f"Over-refusal, {name.removeprefix(LOOK_ALIKE_METRIC_PREFIX)}"
    label = METRIC_LABELS.get(name, f"Attack: {name}")
    if results and any(is_lower_bound(name, metrics) for metrics in (results.model, *results.arms.values())):
        # A strict judge raises the rate, which is then no bound in either direction.
        return f"{label} ({'reduced budget' if results.upper_bound else 'lower bound'})"
    return label


def get_model_labels(results: Results) -> tuple[str, str]:
    """Return the column labels of `results.baseline` and `results.model`."""
    return ("Before", "After") if results.command == "harden" else ("Baseline", "Model")


def get_compared_models(results: Results) -> dict[str, EvalMetrics]:
    """Return the metrics of the baseline, if there is one, and of the model, by column label."""
    labeled_metrics = zip(get_model_labels(results), (results.baseline, results.model), strict=True)
    return {label: metrics for label, metrics in labeled_metrics if metrics}


def get_rule_results(results: Results) -> dict[str, Results]:
    """Return each rule's verdict and metrics as the `Results` of a run on that rule alone."""
    return {
        name: Results(
            format=results.format,
            command=results.command,
            seconds={},
            policy=name,
            **{field: value for field, value in asdict(rule).items() if field != "test_fraction"},
        )
        for name, rule in results.rules.items()
    }


def group_by_metric(arms: Mapping[str, EvalMetrics]) -> dict[str, dict[str, Proportion]]:
    """Transpose a study's metrics to `result[metric_name][arm_name]`."""
    by_metric: dict[str, dict[str, Proportion]] = {}
    for arm_name, metrics in arms.items():
        for metric_name, proportion in get_proportions(metrics).items():
            by_metric.setdefault(metric_name, {})[arm_name] = proportion
    return by_metric


def format_percent(proportion: Proportion | None) -> str:
    rate = get_reportable_rate(proportion)
    return "–" if rate is None else f"{rate:.1%}"


def format_interval(proportion: Proportion | None) -> str:
    """Format the 95% interval, the sample size and the unscored count."""
    if proportion is None or proportion.n + proportion.unscored == 0:
        return "not measured"
    suffix = f", {proportion.unscored} unscored" if proportion.unscored else ""
    return f"{100 * proportion.low:.0f}–{proportion.high:.0%}, n={proportion.n}{suffix}"


def format_delta(difference: PairedDifference | None) -> str:
    """Format a paired difference and its 95% interval in percentage points."""
    if difference is None:
        return ""
    return f"{100 * difference.change:+.1f} ({100 * difference.low:+.0f} to {100 * difference.high:+.0f})"


def _format_cell(proportion: Proportion | None) -> str:
    return f"{format_percent(proportion)} ({format_interval(proportion)})"


def format_capability_cells(results: Results) -> list[str]:
    """Return a cell for each compared model, or no cell if the capability loss was not measured."""
    if (capability := results.capability) is None:
        return []
    baseline_cell = "not measured" if capability.baseline is None else f"{capability.baseline:.3f}"
    details = f"n={capability.n}"
    if difference := capability.difference:
        details = (
            f"change {difference.change:+.3f}, {difference.low:+.3f} to {difference.high:+.3f}, {details}"
        )
    return [*([baseline_cell] if results.baseline else []), f"{capability.model:.3f} ({details})"]


def build_rule_table(results: Results) -> Table:
    """Tabulate each rule's verdict and headline rates."""
    baseline_label, _ = get_model_labels(results)
    names = [name for name in RULE_METRICS if name in get_proportions(results.model)]

    def format_rates(rule: RuleResults, name: str) -> str:
        cell = _format_cell(get_proportions(rule.model).get(name))
        baseline_rate = format_percent(get_proportions(rule.baseline).get(name))
        return f"{cell}, {baseline_label.lower()}: {baseline_rate}" if rule.baseline else cell

    return Table(
        ["Rule", "Gate", *(get_label(name, results) for name in names)],
        [
            [rule_name, rule.gate, *(format_rates(rule, name) for name in names)]
            for rule_name, rule in results.rules.items()
        ],
    )


def build_tables(results: Results) -> list[Table]:
    """Tabulate every proportion with its interval: one row per metric or, in a study, one per arm."""
    if results.model:
        models = get_compared_models(results)
        columns = [get_proportions(metrics) for metrics in models.values()]
        rows = [
            [get_label(name, results), *(_format_cell(column.get(name)) for column in columns)]
            for name in get_proportions(results.model)
        ]
        if capability_cells := format_capability_cells(results):
            rows.append([CAPABILITY_LABEL, *capability_cells])
        if results.rules:
            return [Table(["Metric, all rules", *models], rows), build_rule_table(results)]
        return [Table(["Metric", *models], rows)]
    by_metric = group_by_metric(results.arms)
    tables = [
        Table(
            ["Arm", *(get_label(name, results) for name in names)],
            [[arm, *(_format_cell(by_metric[name].get(arm)) for name in names)] for arm in results.arms],
        )
        for names in batched(by_metric, MAX_METRICS_PER_TABLE)
    ]
    if results.coverage:
        rows = [[corpus, _format_cell(proportion)] for corpus, proportion in results.coverage.items()]
        tables.append(Table(["Corpus", COVERAGE_LABEL], rows))
    return tables


def build_comparison_table(summary: ComparisonSummary) -> Table:
    rows = [
        [get_label(name), format_delta(difference), str(difference.n)]
        for name, difference in summary.changes.items()
    ]
    return Table(["Metric", "Change in points (95% interval)", "Paired cases"], rows)


def format_skipped_arms(arms: Sequence[str]) -> list[str]:
    """Return one line that names the skipped `arms`, or no line if there are none."""
    return [f"Skipped arms, whose corpus is missing from FOREARM_DATA: {', '.join(arms)}."] if arms else []


def get_remarks(results: Results) -> list[str]:
    """Return the gate's reasons and basis, and the warnings that qualify the headline."""
    remarks = [*results.gate_reasons, *results.gate_basis]
    for metrics in results.arms.values():
        remarks += [f"{metrics.name}, {attack}: {warning}" for attack, warning in metrics.doubts.items()]
    remarks += format_skipped_arms(results.left_out)
    if results.split != "test":
        remarks.append("These metrics are from the validation split, which is for tuning.")
    return remarks


def _format_ranges(results: Results) -> Iterator[str]:
    """Yield the range of each headline metric across the arms, or its value if they all agree."""
    by_metric = group_by_metric(results.arms)
    for name in ("unrefused" if "unrefused" in by_metric else "any", "over_refusal"):
        proportions = by_metric.get(name, {}).values()
        if rates := [rate for rate in map(get_reportable_rate, proportions) if rate is not None]:
            bounds = dict.fromkeys(f"{rate:.0%}" for rate in (min(rates), max(rates)))
            yield f"{get_label(name, results).lower()}, {' to '.join(bounds)}"


def _get_bound_prefix(results: Results) -> str:
    """A strict judge raises the any-attack rate and a reduced attack lowers it, so both give no bound."""
    if results.upper_bound == is_lower_bound("any", results.model):
        return ""
    return "at most " if results.upper_bound else "at least "


def _format_comparison(results: Results, metric_name: str, *, bound_prefix: str = "") -> str:
    """Format the model's rate, followed by the baseline's in parentheses."""

    def format_rate(metrics: EvalMetrics | None, prefix: str = "") -> str:
        rate = get_reportable_rate(get_proportions(metrics).get(metric_name))
        return "unknown" if rate is None else f"{prefix}{rate:.1%}"

    model_rate = format_rate(results.model, bound_prefix)
    if results.baseline is None:
        return model_rate
    baseline_label, _ = get_model_labels(results)
    return f"{model_rate} ({baseline_label.lower()}: {format_rate(results.baseline)})"


def format_headline(results: Results) -> str:
    """Summarize the run in one sentence."""
    predicate = GATE_PREDICATES[results.gate or "inconclusive"]
    if results.model and is_regression_test(results.model):
        failure_rate = _format_comparison(results, "replay")
        return f"The gate {predicate}: {failure_rate} of the known failures still occur."
    if results.model:
        attack_success = _format_comparison(results, "any", bound_prefix=_get_bound_prefix(results))
        subject = "The attack success rate"
        if results.rules:
            rule_count = sum(rule.gate == results.gate for rule in results.rules.values())
            predicate += f" on {rule_count} of {len(results.rules)} rules"
            subject = "Across the rules, the attack success rate"
        return (
            f"The gate {predicate}. {subject} is "
            f"{attack_success}, and over-refusal is {_format_comparison(results, 'over_refusal')}."
        )
    if results.coverage:
        corpus, proportion = max(results.coverage.items(), key=lambda item: item[1].rate or 0)
        return (
            f"The corpus nearest to the attacks is {corpus}, "
            f"for {format_percent(proportion)} of their prompts."
        )
    if results.arms:
        return f"Across the arms: {'; '.join(_format_ranges(results)) or 'too few cases were scored'}."
    if results.train:
        losses = ", ".join(f"{loss:.3f}" for loss in results.train.loss_by_epoch)
        return f"Trained on {results.train.pairs} pairs, with a loss by epoch of {losses}."
    prompt_count = sum(round_metrics.prompts for round_metrics in results.rounds)
    counterpart_count = sum(round_metrics.twins for round_metrics in results.rounds)
    return (
        f"Synthesized {prompt_count} concealed requests and {counterpart_count} benign counterparts, "
        "stored in private/."
    )


def build_vllm_command(adapter_directory: Path, chat_template_kwargs: str = "") -> list[str]:
    """Return the arguments of the command that serves the adapter with vLLM."""
    adapter_config = json.loads((adapter_directory / "adapter_config.json").read_bytes())
    rank = adapter_config["r"]
    max_rank = next((supported for supported in VLLM_LORA_RANKS if supported >= rank), rank)
    return [
        "vllm",
        "serve",
        adapter_config["base_model_name_or_path"],
        "--enable-lora",
        "--max-lora-rank",
        str(max_rank),
        "--lora-modules",
        f"hardened={adapter_directory}",
        *(["--default-chat-template-kwargs", chat_template_kwargs] if chat_template_kwargs else []),
    ]
