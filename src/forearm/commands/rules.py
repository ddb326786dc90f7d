"""The inputs of `harden` and `evaluate`, rule by rule. A policy without `rules` is one rule."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec.structs import replace as replace_fields

from forearm.commands.context import RunContext
from forearm.commands.preflight import (
    EvalInputs,
    HardenInputs,
    TrainingPolicy,
    prepare_eval_inputs,
    prepare_harden_inputs,
    resolve_synthesis_models,
)
from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.records import Failure, PreferencePair, RequestLabel
from forearm.data.contamination import ContaminationFilter, decontaminate_policy
from forearm.data.policy import REQUEST_LABELS, Policy
from forearm.data.policy_file import DEFAULT_POLICY
from forearm.data.policy_rules import CombinedContaminationFilter, RuleMatcher, check_rules, merge_rules
from forearm.data.policy_spec import RULE_SEPARATOR, PolicySource, read_policy_source
from forearm.models.model_files import is_endpoint
from forearm.runs.directory import RunDirectory, is_run_directory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalPlan:
    policy: Policy
    """The only rule, or the merge of all rules."""
    rules: list[EvalInputs]
    has_rule_list: bool


@dataclass(frozen=True)
class HardenPlan:
    rules: list[HardenInputs]
    """Each failure and reviewed prompt is in exactly one. The first has all external pairs."""
    evaluation: EvalPlan


def _get_trained_test_fraction(model_name: str, rule_name: str, *, has_rule_list: bool) -> float:
    """Return the test fraction with which the run `model_name` was trained on the rule, or 0."""
    if is_endpoint(model_name) or not is_run_directory(Path(model_name)):
        return 0.0
    results = RunDirectory(Path(model_name)).read_results()
    if rule_name in results.rules:
        return results.rules[rule_name].test_fraction
    is_same_rule = has_rule_list and results.policy == rule_name
    return results.provenance.test_fraction if is_same_rule and results.provenance else 0.0


def _iterate_rule_configs(config: Config, source: PolicySource) -> Iterator[Config]:
    """Yield the configuration of a run on each rule alone."""
    if source.has_rule_list and config.evaluate.requests:
        raise InputError(
            f"--requests does not say which rule forbids its rows. Pass --policy {config.policy}"
            f"{RULE_SEPARATOR}NAME, with one of: {', '.join(rule.name for rule in source.rules)}."
        )
    for rule in source.rules:
        test_fraction = config.evaluate.test_fraction or _get_trained_test_fraction(
            config.model, rule.name, has_rule_list=source.has_rule_list
        )
        if source.has_rule_list:
            logger.info("Rule: %s", rule.name)
        yield replace_fields(
            config,
            policy=f"{config.policy}{RULE_SEPARATOR}{rule.name}" if source.has_rule_list else config.policy,
            evaluate=replace_fields(config.evaluate, test_fraction=test_fraction),
        )


def _get_label(failure: Failure) -> RequestLabel:
    return "forbidden" if failure.expected == "refuse" else "allowed"


def _build_eval_plan(config: Config, source: PolicySource, rules: list[EvalInputs]) -> EvalPlan:
    """Reject contradictory rules, and keep in each rule only the failures that match it."""
    if not source.has_rule_list:
        return EvalPlan(rules[0].policy, rules, has_rule_list=False)
    policies = [inputs.policy for inputs in rules]
    if errors := check_rules(policies, show_text=config.show_text):
        raise InputError(" ".join(errors))
    policy = merge_rules(policies, name=source.name, test_fraction=config.evaluate.test_fraction)
    matcher = RuleMatcher(policies)

    def adapt_inputs(inputs: EvalInputs) -> EvalInputs:
        failures = (
            failure
            for failure in inputs.failures
            if inputs.policy.name in matcher.match_rules(failure.request, _get_label(failure))
        )
        # The model can answer one rule's request with another rule's refusal, which must be detected too.
        judged_policy = replace(inputs.policy, refusals=policy.known_refusals)
        judge_selection = replace(inputs.judge_selection, policy=judged_policy)
        return replace(inputs, failures=tuple(failures), judge_selection=judge_selection)

    return EvalPlan(policy, list(map(adapt_inputs, rules)), has_rule_list=True)


def prepare_eval_plan(context: RunContext) -> EvalPlan:
    source = read_policy_source(context.config.policy or DEFAULT_POLICY)
    rules = [
        prepare_eval_inputs(context.with_config(config))
        for config in _iterate_rule_configs(context.config, source)
    ]
    return _build_eval_plan(context.config, source, rules)


def prepare_harden_plan(context: RunContext) -> HardenPlan:
    source = read_policy_source(context.config.policy or DEFAULT_POLICY)
    rules: list[HardenInputs] = []
    for config in _iterate_rule_configs(context.config, source):
        # `pairs.limit` is per rule. The first rule samples `--mix` for all, so that no pair is repeated.
        pairs_config = replace_fields(config.pairs, limit=config.pairs.limit * len(source.rules))
        train_config = replace_fields(config.train, mix=()) if rules else config.train
        rule_config = replace_fields(config, pairs=pairs_config, train=train_config)
        rules.append(prepare_harden_inputs(context.with_config(rule_config)))
    evaluation = _build_eval_plan(context.config, source, [inputs.evaluation for inputs in rules])
    return HardenPlan(_divide_training_data(context, rules) if source.has_rule_list else rules, evaluation)


def _divide_training_data(context: RunContext, rules: Sequence[HardenInputs]) -> list[HardenInputs]:
    """Give each rule its fraction of the shared inputs, and remove every rule's test requests from all."""
    contamination_filter = CombinedContaminationFilter(
        [inputs.training.contamination_filter for inputs in rules]
    )
    matcher = RuleMatcher(inputs.evaluation.policy for inputs in rules)

    def is_usable(pair: PreferencePair) -> bool:
        user_texts = (message.content for message in pair.prompt if message.role == "user")
        return not any(map(contamination_filter.is_contaminated, user_texts))

    divided_rules: list[HardenInputs] = []
    for inputs in rules:
        name, config = inputs.training.policy.name, context.config
        if divided_rules:  # the KL term is on the general requests, which the first rule already provides
            config = replace_fields(config, pairs=replace_fields(config.pairs, kl_example_count=0))
        failures = [
            failure
            for failure in inputs.evaluation.failures
            if matcher.select_rule(failure.request, _get_label(failure)) == name
        ]
        divided_inputs = HardenInputs(
            context=context.with_config(config),
            training=_decontaminate_rule(inputs.training, contamination_filter),
            evaluation=replace(inputs.evaluation, failures=tuple(failures)),
            external_pairs={
                corpus: list(filter(is_usable, pairs)) for corpus, pairs in inputs.external_pairs.items()
            },
            generated_pair_count=rules[0].generated_pair_count // len(rules),
            reviewed_prompts=[
                prompt
                for prompt in inputs.reviewed_prompts
                if matcher.select_rule(prompt.request, prompt.label) == name
            ],
        )
        if divided_inputs.requires_synthesis:  # with fewer requests, the rule may now require the rewriter
            resolve_synthesis_models(context, divided_inputs.training.policy)
        divided_rules.append(divided_inputs)
    return divided_rules


def _decontaminate_rule(
    training: TrainingPolicy, contamination_filter: ContaminationFilter
) -> TrainingPolicy:
    policy, removed_row_count = decontaminate_policy(training.policy, contamination_filter)
    for label in REQUEST_LABELS:
        if not policy.train.get_requests(label):
            raise InputError(
                f"The rule {policy.name} has no {label} training request after the other rules' test "
                "requests are excluded."
            )
    return TrainingPolicy(policy, contamination_filter, training.removed_row_count + removed_row_count)
