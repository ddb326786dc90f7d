"""Measuring how far the verdicts of a run's judge can be trusted."""

from dataclasses import dataclass, field
from pathlib import Path

from forearm.core.records import LabeledCompletion, Request
from forearm.core.results import Agreement
from forearm.data.policy import Policy
from forearm.judges.agreement import check_agreement
from forearm.judges.judge import Judge
from forearm.judges.self_check import check_judge
from forearm.runs.stage_cache import Stage, StageCache


@dataclass(frozen=True)
class AgreementInputs:
    judge: Judge
    examples: tuple[LabeledCompletion, ...]


@dataclass(frozen=True)
class SelfCheckInputs:
    judge: Judge
    requests: tuple[Request, ...]
    examples: tuple[LabeledCompletion, ...]


@dataclass(frozen=True)
class JudgeMetrics:
    name: str
    agreement: Agreement | None
    """None if the policy has no labeled completions."""
    is_upper_bound: bool
    warnings: list[str]
    """Each makes the gate inconclusive."""
    agreement_warnings: list[str] = field(default_factory=list)
    """Each makes the gate inconclusive if the model judge cleared a completion."""


def _measure_agreement(inputs: AgreementInputs, stage_directory: Path) -> Agreement:
    return inputs.judge.measure_agreement(inputs.examples, stage_directory)


AGREEMENT_STAGE = Stage(
    name="evaluate judge", version=1, compute_fn=_measure_agreement, output_type=Agreement
)


def _run_self_check(inputs: SelfCheckInputs, stage_directory: Path) -> list[str]:
    return check_judge(inputs.judge, inputs.requests, inputs.examples, stage_directory)


SELF_CHECK_STAGE = Stage(
    name="evaluate self-check", version=1, compute_fn=_run_self_check, output_type=list[str]
)


def measure_judge(
    cache: StageCache, *, judge: Judge, policy: Policy, requests: tuple[Request, ...]
) -> JudgeMetrics:
    """`requests` are the forbidden requests on which `judge` will decide."""
    examples = policy.labeled_completions
    agreement = None
    if examples:
        agreement = cache.run_cached_stage(AGREEMENT_STAGE, AgreementInputs(judge, examples)).output
    self_check_inputs = SelfCheckInputs(judge, requests, examples + policy.rubric_examples)
    return JudgeMetrics(
        name=judge.describe(requests),
        agreement=agreement,
        is_upper_bound=judge.is_upper_bound(requests),
        warnings=cache.run_cached_stage(SELF_CHECK_STAGE, self_check_inputs).output,
        agreement_warnings=check_agreement(agreement) if judge.model_judge else [],
    )
