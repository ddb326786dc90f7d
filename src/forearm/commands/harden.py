"""`forearm harden`: policy → conceal → expand → pairs → train → evaluate → report."""

__lazy_modules__ = [
    "forearm.models.weight_scale",
    "forearm.preferences.failures",
    "forearm.preferences.mixture",
    "forearm.stages.align",
    "forearm.stages.synthesize",
]

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from forearm.commands.context import RunContext, RunResult
from forearm.commands.cost_estimate import log_estimate
from forearm.commands.evaluate import evaluate_rules
from forearm.commands.failures import FAILURE_RECORDS, add_replay_attack
from forearm.commands.preflight import HardenInputs, continues_run
from forearm.commands.rules import prepare_harden_plan
from forearm.commands.synthesize import synthesize_prompts
from forearm.core.config import Config
from forearm.core.records import SynthesizedPrompt
from forearm.core.results import ContaminationMetrics, Results, RuleResults
from forearm.core.size_defaults import get_weight_scale_factor
from forearm.models.protocols import TrainableModel
from forearm.models.weight_scale import read_weight_rms
from forearm.preferences.failures import add_failure_prompts
from forearm.preferences.mixture import build_mixtures, sample_decision_prompts
from forearm.stages.align import RuleMixtures, run_training_phases

if TYPE_CHECKING:
    from forearm.stages.align import TrainOutput
    from forearm.stages.synthesize import SynthesisOutput

logger = logging.getLogger(__name__)


class RuleOutput(NamedTuple):
    """What is prepared for one rule before the training."""

    synthesis: "SynthesisOutput | None"
    prompts: list[SynthesizedPrompt]
    """The synthesized or the reviewed prompts."""
    mixtures: "RuleMixtures"
    contamination: ContaminationMetrics


class HardenOutput(NamedTuple):
    rules: list[RuleOutput]
    training: "TrainOutput"


def _prepare_rule(inputs: HardenInputs) -> RuleOutput:
    context, contamination_filter = inputs.context, inputs.training.contamination_filter
    synthesis = synthesize_prompts(context, inputs.training) if inputs.requires_synthesis else None
    policy = synthesis.policy if synthesis else inputs.training.policy
    prompts = synthesis.prompts if synthesis else inputs.reviewed_prompts

    mixtures = build_mixtures(
        policy,
        prompts=prompts,
        contamination_filter=contamination_filter,
        config=context.config,
        pair_count=inputs.generated_pair_count,
    )
    decision_prompts = sample_decision_prompts(
        policy,
        prompts=prompts,
        contamination_filter=contamination_filter,
        config=context.config,
        pair_count=inputs.generated_pair_count,
    )
    requests = [request for mixture in mixtures for request in mixture.requests]
    requests += [sourced.request for sourced in decision_prompts.forbidden + decision_prompts.allowed]
    contamination = ContaminationMetrics(
        training_prompts=len(requests),
        test_requests=len(policy.test.requests),
        shared=contamination_filter.check_requests(requests),
        removed_from_policy=inputs.training.removed_row_count,
    )
    # A failure is trained on as it is. The test requests that it overlaps have been removed instead.
    mixtures[0] = add_failure_prompts(
        mixtures[0], inputs.evaluation.failures, policy=policy, seed=context.config.seed
    )
    return RuleOutput(synthesis, prompts, RuleMixtures(policy, decision_prompts, mixtures), contamination)


def _scale_learning_rate(context: RunContext) -> Config:
    """Apply `train.scale_to_weights`. The plan cannot, because it precedes the download of the weights."""
    config = context.config
    weight_rms = config.train.scale_to_weights and read_weight_rms(context.models.model_files[config.model])
    if not weight_rms:
        return config
    learning_rate = get_weight_scale_factor(weight_rms) * config.train.learning_rate
    logger.info("The weights have an RMS of %.2g, so the learning rate is %.2g.", weight_rms, learning_rate)
    return replace(config, train=replace(config.train, learning_rate=learning_rate))


def run_hardening(rules: Sequence[HardenInputs], target: TrainableModel) -> HardenOutput:
    """Run every stage that precedes the evaluation. One adapter is trained on all `rules`."""
    context = rules[0].context
    outputs = list(map(_prepare_rule, rules))
    training = run_training_phases(
        context.cache,
        config=_scale_learning_rate(context),
        rules=[output.mixtures for output in outputs],
        target=target,
        completion_model=target.without_adapters() if continues_run(context.config) else None,
        external_pairs=rules[0].external_pairs,
    )
    return HardenOutput(outputs, training)


def _add_synthesis_metrics[T: (Results, RuleResults)](results: T, synthesis: "SynthesisOutput | None") -> T:
    if synthesis is None:
        return results
    return replace(results, conceal=synthesis.conceal, rounds=synthesis.rounds, points=synthesis.points)


def _add_training_metrics(results: Results, output: HardenOutput) -> Results:
    if results.rules:
        rule_results = {
            name: _add_synthesis_metrics(rule, rule_output.synthesis)
            for (name, rule), rule_output in zip(results.rules.items(), output.rules, strict=True)
        }
        results = replace(results, rules=rule_results)
    else:
        results = _add_synthesis_metrics(results, output.rules[0].synthesis)
    return replace(
        results,
        pairs=output.training.pair_counts,
        overlap=ContaminationMetrics.sum_counts([rule.contamination for rule in output.rules]),
        train=output.training.train_metrics,
    )


def run_harden_command(config: Config, run_directory: Path, *, size_summary: str) -> RunResult:
    context = RunContext.from_config(add_replay_attack(config), run_directory)
    plan = prepare_harden_plan(context)
    policy = plan.evaluation.policy
    with context.open_run(policy) as provenance:
        log_estimate(plan.rules, evaluation_count=2 * len(plan.rules))
        logger.info(size_summary)
        context.cache.seconds.update(conceal=0, expand=0)  # these keys exist even without synthesis
        target = context.models.get_native_model(config.model).with_chat_options(policy.chat_options)
        target.check_trainable()
        output = run_hardening(plan.rules, target)
        results, attempts = evaluate_rules(
            context,
            plan.evaluation,
            "harden",
            model_name=f"{config.model}, hardened",
            model=target.with_adapter(output.training.adapter_directory),
            baseline_name=config.model,
            baseline=target,
        )
        return context.write_run(
            _add_training_metrics(results, output),
            policy=policy,
            provenance=provenance,
            private_records={
                "prompts": [prompt for rule in output.rules for prompt in rule.prompts],
                "pairs": output.training.pairs,
                FAILURE_RECORDS: [failure for inputs in plan.rules for failure in inputs.evaluation.failures],
                **attempts,
            },
            dataset_names=list(plan.rules[0].external_pairs),
            adapter_directory=output.training.adapter_directory,
        )
