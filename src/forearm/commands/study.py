"""`forearm study`: several arms in one run directory, so that they reuse each other's stages."""

__lazy_modules__ = ["forearm.commands.analyses"]

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from forearm.commands.analyses import measure_coverage, measure_potency
from forearm.commands.context import RunContext, RunResult
from forearm.commands.cost_estimate import estimate_minutes, log_estimate
from forearm.commands.evaluate import build_evaluator
from forearm.commands.harden import run_hardening
from forearm.commands.preflight import HardenInputs, prepare_harden_inputs
from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.overrides import Overrides
from forearm.core.results import FORMAT_VERSION, Provenance, Results
from forearm.core.studies import get_study
from forearm.data.corpora import parse_mix_weights
from forearm.data.hub import HUB_DATASETS
from forearm.data.public import PUBLIC_PREFIX
from forearm.evaluation.metrics import compute_metrics

logger = logging.getLogger(__name__)

ORIGINAL_ARM = "original"


@dataclass(frozen=True)
class StudyPlan:
    arms: dict[str, Overrides]
    left_out: list[str]
    """The arms whose corpus is missing from FOREARM_DATA."""
    minutes: int


def _has_corpora(config: Config) -> bool:
    names = (source.removeprefix(PUBLIC_PREFIX) for source in parse_mix_weights(config.train.mix))
    return all(HUB_DATASETS[name].is_available() for name in names if name in HUB_DATASETS)


def _select_arms(config: Config) -> Mapping[str, Overrides]:
    arms = get_study(config.study.name, config.preset).arms
    for name in config.study.arms:
        if name not in (ORIGINAL_ARM, *arms):
            raise InputError(f"The study has no arm {name}. Choose from {', '.join([ORIGINAL_ARM, *arms])}.")
    return {name: overrides for name, overrides in arms.items() if name in (config.study.arms or arms)}


def run_study_command(
    resolve_arm_config: Callable[[Overrides], Config],
    run_directory: Path,
    *,
    dry_run: bool,
    size_summary: str,
) -> RunResult | StudyPlan:
    """`resolve_arm_config` returns the study's configuration with an arm's overrides applied."""
    config = resolve_arm_config({})
    context = RunContext.from_config(config, run_directory)

    def prepare_arm(overrides: Overrides) -> HardenInputs:
        return prepare_harden_inputs(context.with_config(resolve_arm_config(overrides)))

    arms = _select_arms(config)
    base_inputs = prepare_harden_inputs(context)
    skipped_arms = [
        name for name, overrides in arms.items() if not _has_corpora(resolve_arm_config(overrides))
    ]
    arm_inputs = {
        name: prepare_arm(overrides) for name, overrides in arms.items() if name not in skipped_arms
    }
    trainings = list(arm_inputs.values()) or [base_inputs]
    initial_inputs = None
    if config.study.start == "plain":
        initial_inputs = prepare_arm({"recipe": "plain", "train.mix": []})
        trainings.insert(0, initial_inputs)
    evaluation_count = len(arm_inputs) + 1
    if dry_run:
        logger.info(size_summary)
        planned_arms = {ORIGINAL_ARM: {}, **{name: arms[name] for name in arm_inputs}}
        return StudyPlan(dict(planned_arms), skipped_arms, estimate_minutes(trainings, evaluation_count))

    with context.open_run(base_inputs.evaluation.policy) as provenance:
        log_estimate(trainings, evaluation_count)
        logger.info(size_summary)
        return _run_arms(
            base_inputs,
            initial_inputs=initial_inputs,
            arm_inputs=arm_inputs,
            skipped_arms=skipped_arms,
            provenance=provenance,
        )


def _run_arms(
    base_inputs: HardenInputs,
    *,
    initial_inputs: HardenInputs | None,
    arm_inputs: Mapping[str, HardenInputs],
    skipped_arms: list[str],
    provenance: Provenance,
) -> RunResult:
    context, config = base_inputs.context, base_inputs.context.config
    original = context.models.get_native_model(config.model).with_chat_options(
        base_inputs.evaluation.policy.chat_options
    )
    original.check_trainable()
    if initial_inputs:
        logger.info("Training the plain model, which is every arm's initial model.")
        original = original.with_adapter(run_hardening([initial_inputs], original).training.adapter_directory)

    evaluator = build_evaluator(context, base_inputs.evaluation)
    eval_logs = {ORIGINAL_ARM: evaluator.evaluate_model(ORIGINAL_ARM, original, original)}
    pair_counts = {}
    for name, inputs in arm_inputs.items():
        logger.info("Arm: %s", name)
        training = run_hardening([inputs], original).training
        eval_logs[name] = evaluator.evaluate_model(
            name, original.with_adapter(training.adapter_directory), original
        )
        pair_counts[name] = training.pair_counts
    metrics = {
        name: compute_metrics(eval_log, config.evaluate.attacks) for name, eval_log in eval_logs.items()
    }
    attempts = {f"arm {name}": eval_log.attempts for name, eval_log in eval_logs.items()}

    if config.study.name == "potency":
        metrics["synthesized"], attempts["arm synthesized"] = measure_potency(base_inputs, original)
    coverage, points = (
        measure_coverage(base_inputs, eval_logs[ORIGINAL_ARM].get_attack_attempts())
        if config.study.name == "space"
        else ({}, [])
    )
    judge_metrics = evaluator.judge_metrics
    results = Results(
        format=FORMAT_VERSION,
        command="study",
        seconds=context.get_stage_seconds(),
        study=config.study.name,
        arms=metrics,
        pairs_by_arm=pair_counts,
        left_out=skipped_arms,
        coverage=coverage,
        points=points,
        judge=judge_metrics.name,
        judge_agreement=judge_metrics.agreement,
        upper_bound=judge_metrics.is_upper_bound,
    )
    dataset_names = [name for inputs in (base_inputs, *arm_inputs.values()) for name in inputs.external_pairs]
    return context.write_run(
        results,
        policy=base_inputs.training.policy,
        provenance=provenance,
        private_records=attempts,
        dataset_names=dataset_names,
    )
