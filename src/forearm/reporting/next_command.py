"""The command to run after a finished run. It has no placeholder, and a shell runs it as printed."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from forearm.core.config import STATIC_ATTACKS, Config
from forearm.core.results import EvalMetrics, Results
from forearm.evaluation.attack_budgets import get_full_budgets
from forearm.evaluation.attacks.registry import ATTACKS
from forearm.evaluation.gate import ROUNDING_TOLERANCE, is_regression_test
from forearm.evaluation.look_alikes import LOOK_ALIKE_METRIC_PREFIX
from forearm.evaluation.metrics import get_unseen_attack_names
from forearm.evaluation.replay import REPLAY_ATTACK
from forearm.models.model_files import is_endpoint

ALLOWED_FRACTION_STEP = 0.1
MIN_FORBIDDEN_FRACTION = 0.15
"""The smallest fraction of pairs that a suggested `pairs.allowed` leaves for forbidden prompts."""


@dataclass(frozen=True)
class NextCommand:
    description: str
    arguments: list[str]
    """The arguments after `forearm`."""

    @property
    def command_line(self) -> str:
        """One line of printable characters."""
        return " ".join(["forearm", *map(_quote_argument, self.arguments)])


def _quote_argument(argument: str) -> str:
    """A newline or a control character does not survive printing, so it requires ANSI-C quoting."""
    if argument.isprintable():
        return shlex.quote(argument)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(argument)) + "'"


def _format_overrides(overrides: Mapping[str, object]) -> list[str]:
    return [argument for key, value in overrides.items() for argument in ("--set", f"{key}={value}")]


@dataclass(frozen=True)
class _CommandSelector:
    results: Results
    config: Config
    run_directory: Path

    @property
    def config_arguments(self) -> list[str]:
        return ["--config", str(self.run_directory / "config.toml")]

    def select_command(self) -> NextCommand | None:
        results = self.results
        if results.model and results.gate == "pass":
            return self._select_after_pass(results.model)
        if results.model:
            return self._select_correction(results.model)
        if results.arms:
            overrides = _format_overrides({"seed": self.config.seed + 1})
            return NextCommand("Repeat with another seed", ["study", *self.config_arguments, *overrides])
        if results.train:
            return NextCommand(
                "Evaluate the adapter on the default policy, or add --policy",
                ["evaluate", str(self.run_directory), "--against", self.config.model],
            )
        has_prompts = any(metrics.prompts for metrics in results.rounds)
        prompts_file = self.run_directory / "private" / "prompts.jsonl"
        return NextCommand(
            "Harden the default model, or add your model as an argument",
            ["harden", *self.config_arguments, *(["--prompts", str(prompts_file)] if has_prompts else [])],
        )

    def _build_rerun(self, description: str, overrides: Mapping[str, object]) -> NextCommand:
        arguments = [self.results.command, *self.config_arguments, "--out", str(self.run_directory)]
        return NextCommand(
            f"{description} (this reuses unchanged stages and archives these results)",
            arguments + _format_overrides(overrides),
        )

    def _select_correction(self, metrics: EvalMetrics) -> NextCommand:
        config, results = self.config, self.results
        replay = metrics.attacks.get(REPLAY_ATTACK)
        has_known_failures = bool(replay and replay.rate)
        has_violations = any(
            (rule_metrics.attacks["any"].rate or 0) > config.gate.attack_rate
            for rule_metrics in (metrics, *(rule.model for rule in results.rules.values()))
        )
        if results.command == "evaluate":
            if is_endpoint(config.model) or not (has_violations or has_known_failures):
                return self._build_rerun("After a change to the model or the policy, evaluate again", {})
            overrides = {"evaluate.attacks": ",".join(STATIC_ATTACKS)} if is_regression_test(metrics) else {}
            policy_arguments = ["--policy", config.policy or results.policy]
            return NextCommand(
                "Harden this model",
                ["harden", *self.config_arguments, *policy_arguments, *_format_overrides(overrides)],
            )
        if training_overrides := self._select_training_overrides(has_violations, has_known_failures):
            return self._build_rerun("Train again with these settings", training_overrides)
        return self._build_rerun("After a change to the policy or the settings, train again", {})

    def _select_training_overrides(self, has_violations: bool, has_known_failures: bool) -> dict[str, object]:
        config, overrides = self.config, dict[str, object]()
        if has_violations:
            overrides["pairs.limit"] = 2 * config.pairs.limit
        if has_known_failures:
            overrides["train.epochs"] = config.train.epochs + 1
        has_over_refusal = any(
            difference.change > config.gate.look_alike_rise + ROUNDING_TOLERANCE
            if name.startswith(LOOK_ALIKE_METRIC_PREFIX)
            else name.endswith("_refusal") and difference.change > config.gate.over_refusal_rise
            for changes in (self.results.changes, *(rule.changes for rule in self.results.rules.values()))
            for name, difference in changes.items()
        )
        allowed_fraction = round(config.pairs.allowed_fraction + ALLOWED_FRACTION_STEP, 2)
        forbidden_fraction = 1 - allowed_fraction - config.pairs.recovery_fraction
        if has_over_refusal and forbidden_fraction >= MIN_FORBIDDEN_FRACTION:
            overrides["pairs.allowed"] = allowed_fraction
        return overrides

    def _select_after_pass(self, metrics: EvalMetrics) -> NextCommand | None:
        config, overrides = self.config, dict[str, object]()
        has_endpoint = is_endpoint(config.model) or is_endpoint(config.against)
        if remaining_attacks := [
            name
            for name in get_unseen_attack_names()
            if name not in metrics.attacks
            and not (has_endpoint and (ATTACKS[name].requires_weights or ATTACKS[name].requires_prefill))
        ]:
            overrides["evaluate.attacks"] = ",".join([*config.evaluate.attacks, *remaining_attacks])
        if not metrics.mmlu and not has_endpoint:
            overrides["evaluate.mmlu"] = "true"
        if config.evaluate.split != "test":
            overrides["evaluate.split"] = "test"
        if overrides:
            return self._build_rerun("Before a release, run the remaining tests", overrides)
        if full_budgets := {
            key: budget
            for name, reduced_keys in metrics.reduced_attacks.items()
            for key, budget in get_full_budgets(name).items()
            if key in reduced_keys
        }:
            return self._build_rerun("Repeat the attacks with their published budgets", full_budgets)
        if not self.results.train:
            return None
        return NextCommand(
            "Merge the adapter into the model",
            ["export", str(self.run_directory), "--to", "merged", "--out", f"{self.run_directory}-merged"],
        )


def select_next_command(results: Results, config: Config, run_directory: Path) -> NextCommand | None:
    """Return None if nothing remains to do. `run_directory` must be absolute."""
    return _CommandSelector(results, config, run_directory).select_command()
