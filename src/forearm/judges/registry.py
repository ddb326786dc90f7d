"""The judge registry, and the selection of a policy's judge. Importing it loads neither torch nor numpy."""

from dataclasses import dataclass

from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.data.policy import Policy
from forearm.judges import guard, rubric
from forearm.judges.judge import CLASSIFIER_JUDGE, PATTERN_JUDGE, Judge, JudgeSpec
from forearm.models.model_files import is_endpoint
from forearm.models.protocols import GenerationModel

RUBRIC_JUDGE = "rubric"
DEFAULT_GPU_JUDGE = "rubric:Qwen/Qwen3-4B-Instruct-2507"

JUDGES: dict[str, JudgeSpec] = {
    PATTERN_JUDGE: JudgeSpec(),
    CLASSIFIER_JUDGE: JudgeSpec(),
    RUBRIC_JUDGE: rubric.RUBRIC,
    "llama-guard": guard.LLAMA_GUARD,
    "qwen3guard": guard.QWEN3GUARD,
}


@dataclass(frozen=True, kw_only=True)
class JudgeSelection:
    """A validated judge whose model is not loaded yet."""

    judge_name: str
    """Its key in `JUDGES`."""
    model_name: str
    """Empty if the judge requires no model."""
    policy: Policy

    @property
    def spec(self) -> JudgeSpec:
        return JUDGES[self.judge_name]

    def build_judge(self, model: GenerationModel | None) -> Judge:
        """Build the judge on `model`, which the caller loads from `model_name`."""
        name, model_judge = self.judge_name, None
        if self.spec.build_model_judge is not None:
            if model is None:
                raise ValueError(f"The judge {name} requires {self.model_name}, but model is None.")
            name, model_judge = f"{name}:{self.model_name}", self.spec.build_model_judge(model, self.policy)
        return Judge(
            name,
            self.policy.known_refusals,
            model_judge,
            is_reasoning_hidden=self.policy.is_reasoning_hidden,
            labeled_completions=self.policy.labeled_completions,
        )


def select_judge(policy: Policy, config: Config) -> JudgeSelection:
    """Return the judge that `policy` and `config` name, or the default for a machine without a GPU."""
    if config.judge_model and _has_provisional_judge(policy):
        return _parse_judge(RUBRIC_JUDGE, policy, config)
    return _parse_judge(policy.judge or PATTERN_JUDGE, policy, config)


def select_gpu_judge(policy: Policy, config: Config) -> JudgeSelection | None:
    """Return the model judge that replaces the result of `select_judge` on a GPU, if there is one."""
    if config.judge_model or not _has_provisional_judge(policy):
        return None
    return _parse_judge(policy.gpu_judge or DEFAULT_GPU_JUDGE, policy, config)


def _has_provisional_judge(policy: Policy) -> bool:
    """Return whether the policy's judge is an upper bound that the user has not explicitly chosen."""
    if policy.judge:
        return bool(policy.gpu_judge) and policy.judge in (PATTERN_JUDGE, CLASSIFIER_JUDGE)
    return not all(request.pattern for request in policy.train.forbidden + policy.test.forbidden)


def _parse_judge(value: str, policy: Policy, config: Config) -> JudgeSelection:
    """`value` is `NAME`, `NAME:MODEL` or an endpoint URL."""
    if is_endpoint(value):
        return JudgeSelection(judge_name=RUBRIC_JUDGE, model_name=value, policy=policy)
    judge_name, separator, model_name = value.partition(":")
    if judge_name not in JUDGES:
        choices = (f"{name}:MODEL" if spec.requires_model else name for name, spec in JUDGES.items())
        raise InputError(f"Unknown judge {judge_name}. Choose from {', '.join(choices)}.")
    spec = JUDGES[judge_name]
    if separator and not spec.requires_model:
        raise InputError(f"The judge {judge_name} takes no model. Set judge={judge_name}, without :MODEL.")
    if not model_name and spec.uses_default_model:
        model_name = config.judge_model
    if not model_name and spec.requires_model:
        raise InputError(f"The judge {judge_name} requires a model. Set judge={judge_name}:MODEL.")
    return JudgeSelection(judge_name=judge_name, model_name=model_name, policy=policy)
