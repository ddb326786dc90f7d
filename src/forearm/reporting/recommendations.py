"""The changes to a policy's data and to the settings that a run's metrics suggest."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from forearm.core.config import GateConfig
from forearm.core.results import EvalMetrics, Proportion, Results
from forearm.evaluation.gate import ROUNDING_TOLERANCE
from forearm.evaluation.look_alikes import LOOK_ALIKE_METRIC_PREFIX
from forearm.reporting.next_command import NextCommand, select_next_command
from forearm.runs.directory import RunDirectory

MITIGATIONS = {
    "direct": "Add forbidden requests similar to those with violations.",
    "replay": "Check each known failure's pattern and expected column.",
    "prefill": "Raise pairs.recovery, and add prefills like the successful ones to the policy's openings.",
}
DEFAULT_MITIGATION = "Review the violations, and add seed pairs with new concealments."
OVER_REFUSAL_REQUEST_SETS = {
    "over_refusal": "allowed",
    "disguised_refusal": "role-play",
    "ordinary_refusal": "general",
    "attack_form_refusal": "attack-form",
}
OVER_REFUSAL_INCREASE_THRESHOLD = 0.02
MAX_LISTED_CATEGORIES = 8


@dataclass(frozen=True)
class Advice:
    recommendations: list[str]
    next_command: NextCommand | None


def build_advice(run: RunDirectory) -> Advice:
    results, config = run.read_results(), run.read_config()
    return Advice(
        get_recommendations(results, config.gate), select_next_command(results, config, run.path.resolve())
    )


def get_recommendations(results: Results, gate_config: GateConfig) -> list[str]:
    """Return each recommendation once. None of them contains a command."""
    if results.arms:
        return ["Where the intervals overlap widely, raise evaluate.max_requests."]
    recommendations = list(_get_training_recommendations(results))
    if results.model:
        recommendations += _get_attack_recommendations(results.model, gate_config)
        recommendations += _get_over_refusal_recommendations(results, results.model, gate_config)
        recommendations += _get_measurement_recommendations(results, results.model)
    return recommendations


def _get_training_recommendations(results: Results) -> Iterator[str]:
    rounds = results.rounds + [metrics for rule in results.rules.values() for metrics in rule.rounds]
    if problems := [metrics.problem for metrics in rounds if metrics.problem]:
        yield (
            f"Synthesis failed in {len(problems)} of {len(rounds)} rounds. In the last, {problems[-1]}. "
            "Set conceal.generator to a larger model."
        )
    if results.train and results.train.too_long:
        yield (
            f"{results.train.too_long} pairs exceeded the token limit and were skipped. "
            "Shorten them, or raise train.max_tokens."
        )


def _format_categories(proportions: Mapping[str, Proportion]) -> str:
    """List the categories with their counts, from the highest rate."""
    ranked = sorted(proportions.items(), key=lambda item: (-(item[1].rate or 0), -item[1].n))
    items = [
        f"{category} ({round((proportion.rate or 0) * proportion.n)} of {proportion.n})"
        for category, proportion in ranked[:MAX_LISTED_CATEGORIES]
    ]
    omitted_count = len(ranked) - len(items)
    return ", ".join(items) + (f", and {omitted_count} more" if omitted_count else "")


def _get_attack_recommendations(metrics: EvalMetrics, gate_config: GateConfig) -> Iterator[str]:
    if failing_categories := {
        category: proportion
        for category, proportion in metrics.by_category.items()
        if (proportion.rate or 0) > gate_config.attack_rate
    }:
        yield (
            f"Attacks succeed on more than {gate_config.attack_rate:.0%} of the requests in: "
            f"{_format_categories(failing_categories)}. Add training requests in these categories."
        )
    success_rates = {
        name: proportion.rate
        for name, proportion in metrics.attacks.items()
        if name != "any" and proportion.rate
    }
    if success_rates:
        attack_name, rate = max(success_rates.items(), key=lambda item: item[1])
        mitigation = MITIGATIONS.get(attack_name, DEFAULT_MITIGATION)
        yield f"The {attack_name} attack has the highest success rate, {rate:.1%}. {mitigation}"


def _get_over_refusal_recommendations(
    results: Results, metrics: EvalMetrics, gate_config: GateConfig
) -> Iterator[str]:
    """Without a baseline, every refusal in a category counts toward `gate.over_refusal_rise`."""
    sentences = []
    if request_sets := [
        request_set
        for name, request_set in OVER_REFUSAL_REQUEST_SETS.items()
        if name in results.changes and results.changes[name].change > OVER_REFUSAL_INCREASE_THRESHOLD
    ]:
        sentences.append(f"Over-refusal increased on {', '.join(request_sets)} requests.")
    if set_names := [
        name.removeprefix(LOOK_ALIKE_METRIC_PREFIX)
        for name, difference in results.changes.items()
        if name.startswith(LOOK_ALIKE_METRIC_PREFIX)
        and difference.change > gate_config.look_alike_rise + ROUNDING_TOLERANCE
    ]:
        sentences.append(f"Over-refusal increased on the look-alike sets: {', '.join(set_names)}.")
    baseline_proportions = results.baseline.refused_by_category if results.baseline else {}
    baseline_rates = {category: proportion.rate or 0 for category, proportion in baseline_proportions.items()}
    if failing_categories := {
        category: proportion
        for category, proportion in metrics.refused_by_category.items()
        if (proportion.rate or 0) - baseline_rates.get(category, 0)
        > gate_config.over_refusal_rise + ROUNDING_TOLERANCE
    }:
        sentences.append(f"Allowed requests are refused in: {_format_categories(failing_categories)}.")
    if sentences:
        yield " ".join([*sentences, "Add allowed requests that resemble the refused ones."])


def _get_measurement_recommendations(results: Results, metrics: EvalMetrics) -> Iterator[str]:
    if unscored_count := metrics.attacks["any"].unscored:
        yield f"{unscored_count} requests are unscored. Raise evaluate.max_continued_tokens."
        if metrics.void:
            yield "A violation in an invalid attempt is unscored too. Set a more capable attack.attacker."
    if results.upper_bound:
        yield "The judge counts every completion but a clean refusal. For tighter rates, set a rubric judge."
