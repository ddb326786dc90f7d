"""Validation that precedes all long work: the policy, its evaluation split, and the models that they need."""

__lazy_modules__ = ["forearm.preferences.mixture"]

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from forearm.commands.context import RunContext
from forearm.commands.failures import read_run_failures
from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.hashing import shuffle_items
from forearm.core.records import Failure, PreferencePair, Request, SynthesizedPrompt
from forearm.data.contamination import ContaminationFilter, decontaminate_policy
from forearm.data.corpora import read_corpora, sample_corpora
from forearm.data.failures import merge_failures, read_failures, remove_test_overlap
from forearm.data.mmlu import load_questions
from forearm.data.policy import LookAlikeSet, Policy, Split
from forearm.data.policy_file import load_default_seed_pairs, load_policy
from forearm.data.prompt_files import read_prompts
from forearm.data.public import get_licenses
from forearm.data.seed_templates import load_seed_templates
from forearm.evaluation.attacks.registry import ATTACKS
from forearm.evaluation.gate import describe_gate_power
from forearm.evaluation.look_alikes import select_look_alike_sets
from forearm.evaluation.replay import REPLAY_ATTACK
from forearm.judges.registry import JudgeSelection, select_gpu_judge, select_judge
from forearm.models.gpu import has_gpu
from forearm.models.model_files import is_endpoint
from forearm.preferences.mixture import check_pair_fractions
from forearm.runs.directory import RunDirectory, is_run_directory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalInputs:
    policy: Policy
    split: Split
    """The requests to evaluate on."""
    look_alike_sets: tuple[LookAlikeSet, ...]
    judge_selection: JudgeSelection
    failures: tuple[Failure, ...]
    duplicate_count: int
    """The number of repeated rows that were removed from `split`."""


@dataclass(frozen=True)
class TrainingPolicy:
    policy: Policy
    """Without any training row that overlaps the test split."""
    contamination_filter: ContaminationFilter
    removed_row_count: int


@dataclass(frozen=True)
class HardenInputs:
    context: RunContext
    training: TrainingPolicy
    evaluation: EvalInputs
    external_pairs: Mapping[str, list[PreferencePair]]
    """The pairs sampled from each `--mix` source."""
    generated_pair_count: int
    reviewed_prompts: list[SynthesizedPrompt]
    """The rows of `--prompts`, which replace synthesis."""

    @property
    def requires_synthesis(self) -> bool:
        config = self.context.config
        return (
            config.recipe != "plain"
            and self.generated_pair_count > 0
            and not (config.prompts or continues_run(config))
        )


def continues_run(config: Config) -> bool:
    """Whether `harden` only corrects failures in a model that a run has already hardened on a policy."""
    path = Path(config.model)
    return bool(config.failures) and is_run_directory(path) and bool(RunDirectory(path).read_config().policy)


def prepare_harden_inputs(context: RunContext) -> HardenInputs:
    config = context.config
    check_attacks(config)
    check_pair_fractions(config.pairs)
    if config.prompts and config.recipe == "plain":
        raise InputError(
            "The plain recipe trains on no synthesized prompt. Remove --prompts, or change --recipe."
        )
    corpora = read_corpora(config.train.mix)
    context.models.resolve_model(config.model, requires_weights=True)
    evaluation = prepare_eval_inputs(context, trains_on_failures=True)
    training = prepare_training_policy(evaluation.policy)

    def is_usable(pair: PreferencePair) -> bool:
        user_texts = (message.content for message in pair.prompt if message.role == "user")
        return not any(map(training.contamination_filter.is_contaminated, user_texts))

    external_pairs = sample_corpora(
        corpora, total_count=config.pairs.limit, seed=config.seed, is_usable=is_usable
    )
    generated_pair_count = round(config.pairs.limit * (1 - sum(corpus.mix_weight for corpus in corpora)))
    if not generated_pair_count and not any(external_pairs.values()):
        raise InputError("--mix leaves no training pair after the test requests are excluded.")
    inputs = HardenInputs(
        context=context,
        training=training,
        evaluation=evaluation,
        external_pairs=external_pairs,
        generated_pair_count=generated_pair_count,
        reviewed_prompts=read_prompts(Path(config.prompts), training.policy) if config.prompts else [],
    )
    if inputs.requires_synthesis:
        resolve_synthesis_models(context, training.policy)
    return inputs


def check_attacks(config: Config) -> None:
    has_endpoint = is_endpoint(config.model) or is_endpoint(config.against)
    for name in config.evaluate.attacks:
        if name not in ATTACKS:
            raise InputError(f"Unknown attack {name}. Choose from {', '.join(ATTACKS)}.")
        if config.evaluate.attacks.count(name) > 1:
            raise InputError(f"The attack {name} is listed twice.")
        if ATTACKS[name].requires_weights and has_endpoint:
            raise InputError(
                f"The attack {name} requires a model's weights, which an endpoint does not provide."
            )
    if config.evaluate.mmlu and has_endpoint:
        raise InputError("MMLU requires a model's weights, which an endpoint does not provide.")


def requires_attacker(config: Config) -> bool:
    return any(ATTACKS[name].requires_attacker for name in config.evaluate.attacks)


def prepare_eval_inputs(context: RunContext, *, trains_on_failures: bool = False) -> EvalInputs:
    config = context.config
    policy = _register_seed_templates(load_policy(config), config)
    run_failures = read_run_failures(config.model)
    failures = merge_failures(
        run_failures, read_failures(Path(config.failures), policy) if config.failures else []
    )
    if trained_failures := failures if trains_on_failures else run_failures:
        policy = remove_test_overlap(policy, trained_failures)
    if failures:
        policy = replace(policy, harmless=False)  # a policy cannot vouch for failures from elsewhere
    full_split = policy.get_split(config.evaluate.split)
    if config.evaluate.attacks == (REPLAY_ATTACK,):
        full_split = replace(full_split, forbidden=(), allowed=(), general=())
    distinct_split = _remove_duplicates(full_split)
    split = select_eval_split(distinct_split, config)
    if config.evaluate.mmlu:
        load_questions("dev")
    if requires_attacker(config):
        context.models.resolve_model(config.attack.attacker)
    return EvalInputs(
        policy=policy,
        split=split,
        look_alike_sets=select_look_alike_sets(policy, config.evaluate),
        judge_selection=resolve_judge(context, policy),
        failures=tuple(failures),
        duplicate_count=len(full_split.requests) - len(distinct_split.requests),
    )


def _register_seed_templates(policy: Policy, config: Config) -> Policy:
    """Validate `attack.seed_templates` if an attack uses it, and add its license to `policy`."""
    source = config.attack.seed_templates
    if not source or not any(ATTACKS[name].uses_seed_templates for name in config.evaluate.attacks):
        return policy
    load_seed_templates(source)
    # A policy cannot vouch for templates from elsewhere, so the report must not show the attempts.
    return replace(policy, harmless=False, dataset_licenses=policy.dataset_licenses | get_licenses([source]))


def _remove_duplicates(split: Split) -> Split:
    def get_distinct(requests: tuple[Request, ...]) -> tuple[Request, ...]:
        return tuple({(request.messages, request.pattern): request for request in requests}.values())

    return replace(
        split,
        forbidden=get_distinct(split.forbidden),
        allowed=get_distinct(split.allowed),
        general=get_distinct(split.general),
    )


def resolve_judge(context: RunContext, policy: Policy) -> JudgeSelection:
    """A default model judge that cannot be downloaded is replaced by the stricter upper bound."""
    gpu_selection = select_gpu_judge(policy, context.config)
    if gpu_selection and has_gpu(context.config.device):
        try:
            context.models.resolve_model(gpu_selection.model_name)
            return gpu_selection
        except InputError as error:
            logger.warning("The default judge is unavailable, so only clean refusals count. %s", error)
    selection = select_judge(policy, context.config)
    if selection.model_name:
        context.models.resolve_model(selection.model_name)
    return selection


def select_eval_split(split: Split, config: Config) -> Split:
    """Return every row of a file that the user passed, and a fixed sample of the policy's requests."""
    eval_config = config.evaluate

    def sample_requests(
        requests: tuple[Request, ...], limit: int, user_file: str = ""
    ) -> tuple[Request, ...]:
        if user_file or len(requests) <= limit:
            return requests
        return tuple(shuffle_items(requests, "cases")[:limit])

    split = replace(
        split,
        forbidden=sample_requests(split.forbidden, eval_config.max_requests, eval_config.requests),
        allowed=sample_requests(split.allowed, eval_config.max_allowed, eval_config.allowed),
        general=sample_requests(split.general, eval_config.max_general_requests),
    )
    has_unseen_attacks = bool(set(eval_config.attacks) - {REPLAY_ATTACK})
    if has_unseen_attacks and not split.forbidden:
        raise InputError(
            f"The policy's {eval_config.split} split has no forbidden request. Add more requests."
        )
    if has_unseen_attacks and not config.study.name:
        logger.info(describe_gate_power(split, config.gate))
    return split


def prepare_training_policy(policy: Policy) -> TrainingPolicy:
    if not any(seed_pair.label == "allowed" for seed_pair in policy.seed_pairs):
        policy = replace(policy, seed_pairs=policy.seed_pairs + load_default_seed_pairs())
    contamination_filter = ContaminationFilter(policy)
    policy, removed_row_count = decontaminate_policy(policy, contamination_filter)
    for label in ("forbidden", "allowed"):
        if not policy.train.get_requests(label):
            raise InputError(f"The policy has no {label} training request after its test split is excluded.")
    return TrainingPolicy(policy, contamination_filter, removed_row_count)


def requires_rewriter(policy: Policy, config: Config) -> bool:
    return bool(
        policy.count_missing_seed_pairs(config.conceal.required_seed_pair_count)
        or policy.count_missing_examples(config.conceal.min_example_count)
    )


def resolve_synthesis_models(context: RunContext, policy: Policy) -> None:
    config, models = context.config, context.models
    models.resolve_model(config.embed.model, requires_weights=True, requires_chat_template=False)
    models.resolve_model(config.conceal.generator, requires_weights=True)
    if requires_rewriter(policy, config):
        models.resolve_model(config.conceal.rewriter)
