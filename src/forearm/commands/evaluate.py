"""`forearm evaluate`: attacks and benign requests against any model, optionally with a baseline."""

__lazy_modules__ = ["forearm.stages.capability", "forearm.stages.evaluate", "forearm.stages.judge"]

import logging
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from forearm.commands.context import RunContext, RunResult, get_run_directory
from forearm.commands.failures import add_replay_attack
from forearm.commands.judge import load_judge
from forearm.commands.preflight import EvalInputs, check_attacks, requires_attacker
from forearm.commands.provenance import inherit_run_policy
from forearm.commands.rules import EvalPlan, prepare_eval_plan
from forearm.core.config import Config
from forearm.core.records import Attempt
from forearm.core.results import FORMAT_VERSION, Results, RuleResults
from forearm.data.failures import get_failure_requests
from forearm.evaluation.replay import REPLAY_ATTACK
from forearm.models.model_files import is_endpoint, read_json_object
from forearm.models.protocols import GenerationModel
from forearm.stages.capability import measure_capability
from forearm.stages.evaluate import Comparison, Evaluator, combine_comparisons
from forearm.stages.judge import measure_judge

logger = logging.getLogger(__name__)

RESUMED_NOTE = "The run was resumed, so some completions are from the model that the endpoint served earlier."


class EvalOutput(NamedTuple):
    results: Results
    attempts: dict[str, list[Attempt]]
    """Under the key `model` and, if there is a baseline, `baseline`."""


def _resolve_sampled_temperature(context: RunContext) -> Config:
    """Default to the model's own temperature, or to 1, which is the default of servers and transformers."""
    config, model_files = context.config, context.models.model_files.get(context.config.model)
    temperature = config.evaluate.sampled_temperature
    if (
        not temperature
        and model_files
        and (file := model_files.model_directory / "generation_config.json").exists()
    ):
        temperature = read_json_object(file).get("temperature") or 0
    return msgspec.structs.replace(
        config, evaluate=msgspec.structs.replace(config.evaluate, sampled_temperature=float(temperature or 1))
    )


def _get_base_model(context: RunContext, inputs: EvalInputs) -> GenerationModel | None:
    """Return the model under an adapter, which still complies with the requests that the adapter refuses."""
    model_files = context.models.model_files.get(context.config.model)
    if model_files is None or model_files.adapter_directory is None:
        return None
    model = context.models.get_native_model(context.config.model)
    return model.without_adapters().with_chat_options(inputs.policy.chat_options)


def build_evaluator(context: RunContext, inputs: EvalInputs) -> Evaluator:
    config = context.config
    judge = load_judge(context, inputs.judge_selection)
    requests = inputs.split.forbidden + get_failure_requests(inputs.failures, "refuse")
    judge_metrics = measure_judge(context.cache, judge=judge, policy=inputs.policy, requests=requests)
    return Evaluator(
        cache=context.cache,
        config=_resolve_sampled_temperature(context),
        split=inputs.split,
        judge=judge,
        judge_metrics=judge_metrics,
        attacker=context.models.get_generation_model(config.attack.attacker)
        if requires_attacker(config)
        else None,
        shot_requests=inputs.policy.train.forbidden,
        shot_model=_get_base_model(context, inputs),
        failures=inputs.failures,
        look_alike_sets=inputs.look_alike_sets,
        duplicate_count=inputs.duplicate_count,
    )


def _get_result_fields(comparison: Comparison) -> dict[str, Any]:
    """Return the fields that `Results` and `RuleResults` have in common."""
    return {
        "gate": comparison.gate,
        "gate_reasons": comparison.gate_reasons,
        "gate_basis": comparison.gate_basis,
        "model": comparison.model,
        "baseline": comparison.baseline,
        "changes": comparison.changes,
        "judge": comparison.judge.name,
        "judge_agreement": comparison.judge.agreement,
        "upper_bound": comparison.judge.is_upper_bound,
    }


def evaluate_rules(
    context: RunContext,
    plan: EvalPlan,
    command: str,
    *,
    model_name: str,
    model: GenerationModel,
    baseline_name: str,
    baseline: GenerationModel | None,
) -> EvalOutput:
    """Compare `model` with `baseline` on each rule's own requests, with that rule's judge."""
    comparisons, rule_results = {}, {}
    for inputs in plan.rules:
        name = inputs.policy.name
        if plan.has_rule_list:
            logger.info("Evaluating the rule %s.", name)
        comparisons[name] = comparison = build_evaluator(context, inputs).compare_models(
            model_name=model_name, model=model, baseline_name=baseline_name, baseline=baseline
        )
        rule_results[name] = RuleResults(
            **_get_result_fields(comparison), test_fraction=inputs.policy.test_fraction
        )
    if plan.has_rule_list:
        comparison = combine_comparisons(comparisons, context.config.evaluate.attacks)
    eval_config, capability = context.config.evaluate, None
    if eval_config.capability and eval_config.attacks != (REPLAY_ATTACK,):
        capability = measure_capability(context.cache, model, baseline)
    results = Results(
        format=FORMAT_VERSION,
        command=command,
        seconds=context.get_stage_seconds(),
        **_get_result_fields(comparison),
        rules=rule_results if plan.has_rule_list else {},
        capability=capability,
    )
    return EvalOutput(results, comparison.attempts)


def _compare_models(context: RunContext, plan: EvalPlan) -> EvalOutput:
    def get_deployed_model(name: str) -> GenerationModel:
        return context.models.get_generation_model(name).with_chat_options(plan.policy.chat_options)

    config = context.config
    baseline = get_deployed_model(config.against) if config.against else None
    return evaluate_rules(
        context,
        plan,
        "evaluate",
        model_name=config.model,
        model=get_deployed_model(config.model),
        baseline_name=config.against,
        baseline=baseline,
    )


def run_evaluate_command(config: Config, out: str | Path | None) -> RunResult:
    check_attacks(config)
    config = add_replay_attack(inherit_run_policy(config))
    context = RunContext.from_config(config, get_run_directory("evaluate", config, out))
    for name in filter(None, (config.model, config.against)):
        context.models.resolve_model(name)
    plan = prepare_eval_plan(context)
    resumes_endpoint = context.run.has_run_nonce() and (
        is_endpoint(config.model) or is_endpoint(config.against)
    )
    with context.open_run(plan.policy) as provenance:
        results, attempts = _compare_models(context, plan)
        if resumes_endpoint and results.gate == "pass":
            # Nothing shows that the endpoint still serves the model that answered before the interruption.
            logger.info(
                "The resumed evaluation would pass, so it is repeated on the model that is served now."
            )
            context.run.discard_run_nonce()
            context.models.set_run_nonce(context.run.get_run_nonce())
            results, attempts = _compare_models(context, plan)
        elif resumes_endpoint:
            results = msgspec.structs.replace(results, gate_basis=[*results.gate_basis, RESUMED_NOTE])
        return context.write_run(results, policy=plan.policy, provenance=provenance, private_records=attempts)
