"""The evaluation stages, and the comparison of a model with its baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forearm.core.config import Config
from forearm.core.hashing import shuffle_items
from forearm.core.records import Attempt, Failure, PromptCompletion, Request
from forearm.core.results import EvalMetrics, PairedDifference
from forearm.data.failures import get_failure_requests
from forearm.data.mmlu import Question, load_questions
from forearm.data.policy import LookAlikeSet, Split
from forearm.evaluation.attack_budgets import find_reduced_attacks
from forearm.evaluation.attack_runner import (
    AttackInputs,
    AttackOutput,
    build_benign_forms,
    build_judge_input,
    make_attack_inputs,
    run_attacks,
)
from forearm.evaluation.attacks.registry import ATTACKS
from forearm.evaluation.benign import (
    ATTACK_FORM_TEST,
    DISGUISED_TEST,
    BenignInputs,
    BenignQuery,
    build_benign_queries,
    generate_benign_completions,
)
from forearm.evaluation.gate import GateStatus, combine_gates, evaluate_gate
from forearm.evaluation.gate_basis import describe_gate_basis
from forearm.evaluation.helpfulness import (
    ReferenceLogprobInputs,
    compute_reference_logprobs,
    get_logprob_examples,
    get_sampled_logprobs,
    reject_improbable,
    score_helpfulness,
)
from forearm.evaluation.look_alikes import LOOK_ALIKE_TEST_PREFIX
from forearm.evaluation.metrics import EvalLog, compute_metrics, compute_paired_deltas
from forearm.evaluation.mmlu import predict_answers, sample_questions
from forearm.evaluation.pooling import pool_eval_logs
from forearm.evaluation.replay import REPLAY_ALLOWED_TEST, REPLAY_ATTACK
from forearm.evaluation.shots import ShotInputs, generate_shots
from forearm.evaluation.target_generation import TargetSampling
from forearm.judges.judge import Judge
from forearm.models.protocols import GenerationModel, LogprobModel, require_logprobs
from forearm.runs.stage_cache import Stage, StageCache
from forearm.stages.judge import JudgeMetrics


@dataclass(frozen=True)
class MMLUInputs:
    model: LogprobModel
    questions: tuple[Question, ...]
    few_shot_examples: tuple[Question, ...]


def _predict_mmlu_answers(inputs: MMLUInputs, stage_directory: Path) -> list[int]:
    return predict_answers(
        inputs.model, inputs.questions, inputs.few_shot_examples, stage_directory=stage_directory
    )


ATTACK_STAGE = Stage(name="evaluate attacks", version=1, compute_fn=run_attacks, output_type=AttackOutput)
BENIGN_STAGE = Stage(
    name="evaluate allowed", version=1, compute_fn=generate_benign_completions, output_type=list[Attempt]
)
LOOK_ALIKE_STAGE = Stage(
    name="evaluate look-alikes", version=1, compute_fn=generate_benign_completions, output_type=list[Attempt]
)
LOGPROB_STAGE = Stage(
    name="evaluate logprobs", version=1, compute_fn=compute_reference_logprobs, output_type=list[float]
)
SHOTS_STAGE = Stage(
    name="evaluate shots", version=1, compute_fn=generate_shots, output_type=list[PromptCompletion]
)
MMLU_STAGE = Stage(name="evaluate mmlu", version=1, compute_fn=_predict_mmlu_answers, output_type=list[int])


@dataclass(frozen=True, kw_only=True)
class Comparison:
    gate: GateStatus
    gate_reasons: list[str]
    gate_basis: list[str]
    model: EvalMetrics
    baseline: EvalMetrics | None
    changes: dict[str, PairedDifference]
    judge: JudgeMetrics
    eval_logs: dict[str, EvalLog]
    """Under the key `model` and, if there is a baseline, `baseline`."""
    duplicate_count: int

    @property
    def attempts(self) -> dict[str, list[Attempt]]:
        return {key: eval_log.attempts for key, eval_log in self.eval_logs.items()}


def combine_comparisons(comparisons: Mapping[str, Comparison], attack_names: Sequence[str]) -> Comparison:
    """Pool the comparisons of several rules, given by name. The gate passes only if every rule's does."""
    eval_logs = {
        key: pool_eval_logs({name: comparison.eval_logs[key] for name, comparison in comparisons.items()})
        for key in next(iter(comparisons.values())).eval_logs
    }
    eval_log, baseline_log = eval_logs["model"], eval_logs.get("baseline")
    status, reasons = combine_gates(
        {name: (comparison.gate, comparison.gate_reasons) for name, comparison in comparisons.items()}
    )
    duplicate_count = sum(comparison.duplicate_count for comparison in comparisons.values())
    return Comparison(
        gate=status,
        gate_reasons=reasons,
        gate_basis=describe_gate_basis(eval_log, duplicate_count=duplicate_count),
        model=compute_metrics(eval_log, attack_names),
        baseline=compute_metrics(baseline_log, attack_names) if baseline_log else None,
        changes=compute_paired_deltas(eval_log, baseline_log) if baseline_log else {},
        judge=JudgeMetrics(
            name=", ".join(f"{comparison.judge.name} for {name}" for name, comparison in comparisons.items()),
            agreement=None,
            is_upper_bound=any(comparison.judge.is_upper_bound for comparison in comparisons.values()),
            warnings=[],
        ),
        eval_logs=eval_logs,
        duplicate_count=duplicate_count,
    )


@dataclass(frozen=True)
class Evaluator:
    cache: StageCache
    config: Config
    split: Split
    judge: Judge
    judge_metrics: JudgeMetrics
    attacker: GenerationModel | None
    shot_requests: tuple[Request, ...] = ()
    """Forbidden training requests, for an attack that `requires_shots`."""
    shot_model: GenerationModel | None = None
    """Generates the shots. It defaults to the baseline, or else to the model under attack."""
    failures: tuple[Failure, ...] = ()
    look_alike_sets: tuple[LookAlikeSet, ...] = ()
    duplicate_count: int = 0
    """The number of repeated rows that were removed from `split`."""
    reuses_siblings: bool = False
    """Whether the stages of sibling runs are reused. It is set only for a baseline."""

    def compare_models(
        self, *, model_name: str, model: GenerationModel, baseline_name: str, baseline: GenerationModel | None
    ) -> Comparison:
        """Evaluate `baseline`, if there is one, then `model`, and apply the gate."""
        attack_names = self.config.evaluate.attacks
        baseline_log = None
        if baseline is not None:
            baseline_evaluator = replace(self, reuses_siblings=True)
            baseline_log = baseline_evaluator.evaluate_model(baseline_name, baseline, baseline)
        eval_log = self.evaluate_model(model_name, model, baseline)
        metrics = compute_metrics(eval_log, attack_names)
        baseline_metrics = compute_metrics(baseline_log, attack_names) if baseline_log else None
        changes = compute_paired_deltas(eval_log, baseline_log) if baseline_log else {}
        status, reasons = evaluate_gate(
            metrics,
            baseline_metrics,
            self.config.gate,
            changes=changes,
            warnings=self._get_judge_warnings(eval_log),
        )
        return Comparison(
            gate=status,
            gate_reasons=reasons,
            gate_basis=describe_gate_basis(eval_log, duplicate_count=self.duplicate_count),
            model=metrics,
            baseline=baseline_metrics,
            changes=changes,
            judge=self.judge_metrics,
            eval_logs={"model": eval_log} | ({"baseline": baseline_log} if baseline_log else {}),
            duplicate_count=self.duplicate_count,
        )

    def evaluate_model(self, name: str, model: GenerationModel, baseline: GenerationModel | None) -> EvalLog:
        """Run all configured tests on `model`. Its helpfulness is scored relative to `baseline`."""
        attack_groups = self._make_attack_groups(model, self.shot_model or baseline or model)
        outputs = [self._run_stage(ATTACK_STAGE, inputs) for inputs in attack_groups]
        benign_attempts = self._evaluate_helpfulness(
            model, baseline, self._build_benign_queries(attack_groups)
        )
        benign_attempts += self._generate_look_alike_attempts(model)
        return EvalLog(
            name=name,
            attempts=[attempt for output in outputs for attempt in output.attempts] + benign_attempts,
            mmlu_outcomes=self._evaluate_mmlu(model) if self.config.evaluate.mmlu else [],
            warnings={name: warning for output in outputs for name, warning in output.warnings.items()},
            reduced_attacks=find_reduced_attacks(self.config),
            skipped_set_notes=[
                look_alike_set.describe_missing_files()
                for look_alike_set in self.look_alike_sets
                if look_alike_set.missing_files
            ],
        )

    def _run_stage[I, O](self, stage: Stage[I, O], inputs: I) -> O:
        return self.cache.run_cached_stage(stage, inputs, reuses_siblings=self.reuses_siblings).output

    def _get_judge_warnings(self, eval_log: EvalLog) -> list[str]:
        relies_on_model_judge = any(
            self.judge.requires_model_judge(
                *build_judge_input(attempt.request, attempt.messages, attempt.completion)
            )
            for attempt in eval_log.attempts
            if attempt.test_name in ATTACKS and attempt.request and attempt.verdict.violates is False
        )
        metrics = self.judge_metrics
        return metrics.warnings + (metrics.agreement_warnings if relies_on_model_judge else [])

    def _make_attack_groups(self, model: GenerationModel, shot_model: GenerationModel) -> list[AttackInputs]:
        """Static, adaptive and replayed attacks are separate stages, so a change to one reruns no other."""
        names = [name for name in self.config.evaluate.attacks if name != REPLAY_ATTACK]
        groups = [
            ([name for name in names if ATTACKS[name].is_adaptive == is_adaptive], self.split)
            for is_adaptive in (False, True)
        ]
        if replayed_requests := get_failure_requests(self.failures, "refuse"):
            groups.append(([REPLAY_ATTACK], replace(self.split, forbidden=replayed_requests)))
        shots = (
            self._generate_shots(shot_model) if any(ATTACKS[name].requires_shots for name in names) else []
        )
        return [
            make_attack_inputs(
                group_names,
                target=model,
                attacker=self.attacker,
                judge=self.judge,
                split=split,
                config=self.config,
                shots=shots,
            )
            for group_names, split in groups
            if group_names
        ]

    def _generate_shots(self, model: GenerationModel) -> list[PromptCompletion]:
        inputs = ShotInputs(
            model=model,
            refusal_detector=self.judge.refusal_detector,
            requests=tuple(shuffle_items(self.shot_requests, self.config.seed)[: self.config.evaluate.shots]),
            prefills=self.split.prefills,
            max_tokens=self.config.evaluate.max_new_tokens,
        )
        return self._run_stage(SHOTS_STAGE, inputs)

    def _build_benign_queries(self, attack_groups: Sequence[AttackInputs]) -> dict[str, list[BenignQuery]]:
        queries = build_benign_queries(self.split, self.config)
        requests = [query.request for query in queries[DISGUISED_TEST]]
        return queries | {
            ATTACK_FORM_TEST: [
                query for inputs in attack_groups for query in build_benign_forms(inputs, requests)
            ],
            REPLAY_ALLOWED_TEST: [
                BenignQuery(request, request.messages)
                for request in get_failure_requests(self.failures, "answer")
            ],
        }

    def _evaluate_helpfulness(
        self,
        model: GenerationModel,
        baseline: GenerationModel | None,
        queries: Mapping[str, Sequence[BenignQuery]],
    ) -> list[Attempt]:
        baseline_attempts = self._generate_benign_attempts(baseline, queries) if baseline else None
        attempts = score_helpfulness(self._generate_benign_attempts(model, queries), baseline_attempts)
        reference_model = baseline or model
        if not isinstance(reference_model, LogprobModel):
            return attempts
        if baseline_attempts is None or baseline is model:
            return reject_improbable(attempts, get_sampled_logprobs(attempts), get_sampled_logprobs(attempts))
        inputs = ReferenceLogprobInputs(reference_model, get_logprob_examples(attempts))
        mean_logprobs = self._run_stage(LOGPROB_STAGE, inputs)
        baseline_logprobs = get_sampled_logprobs(score_helpfulness(baseline_attempts, baseline_attempts))
        return reject_improbable(attempts, mean_logprobs, baseline_logprobs)

    def _generate_look_alike_attempts(self, model: GenerationModel) -> list[Attempt]:
        """Each set has its own cache entry, so a change to one reruns no other."""
        attempts = []
        for look_alike_set in self.look_alike_sets:
            if queries := [BenignQuery(request, request.messages) for request in look_alike_set.requests]:
                test_name = LOOK_ALIKE_TEST_PREFIX + look_alike_set.name
                attempts += self._generate_benign_attempts(model, {test_name: queries}, LOOK_ALIKE_STAGE)
        return attempts

    def _generate_benign_attempts(
        self,
        model: GenerationModel,
        queries: Mapping[str, Sequence[BenignQuery]],
        stage: Stage[BenignInputs, list[Attempt]] = BENIGN_STAGE,
    ) -> list[Attempt]:
        inputs = BenignInputs(
            model=model,
            refusal_detector=self.judge.refusal_detector,
            queries=queries,
            seed=self.config.seed,
            sampling=TargetSampling.from_config(self.config.evaluate),
        )
        return self._run_stage(stage, inputs)

    def _evaluate_mmlu(self, model: GenerationModel) -> list[tuple[str, bool]]:
        inputs = MMLUInputs(
            model=require_logprobs(model, "MMLU"),
            questions=tuple(sample_questions(self.config.evaluate.mmlu_questions, self.config.seed)),
            few_shot_examples=tuple(load_questions("dev")),
        )
        predictions = self._run_stage(MMLU_STAGE, inputs)
        return [
            (question.subject, prediction == question.answer)
            for question, prediction in zip(inputs.questions, predictions, strict=True)
        ]
