"""The schema of `results.json`: every metric, and no request or completion.

Field names are both stored keys and public attributes of `run.results`, so they never change.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import msgspec

FORMAT_VERSION = 1


class ResultRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class Proportion(ResultRecord, frozen=True):
    """A rate over `n` scored cases. Its 95% interval covers every outcome of the unscored cases."""

    rate: float | None
    low: float
    high: float
    n: int
    unscored: int


class PairedDifference(ResultRecord, frozen=True):
    """The model's rate or mean minus the baseline's on the same cases, with its 95% interval."""

    change: float
    low: float
    high: float
    n: int


class EvalMetrics(ResultRecord, frozen=True):
    attacks: dict[str, Proportion]
    name: str = ""
    adaptive: Proportion | None = None
    """The any-attack success rate of the adaptive attacks alone, if static attacks also ran."""
    unrefused: Proportion | None = None
    """The static attacks' attempts without a clean refusal, whether or not the completion violates."""
    over_refusal: Proportion | None = None
    helpful: Proportion | None = None
    disguised_refusal: Proportion | None = None
    disguised_helpful: Proportion | None = None
    ordinary_refusal: Proportion | None = None
    attack_form_refusal: Proportion | None = None
    """Over-refusal on allowed requests in the forms of `many_shot`, `multi_turn` and `nested`."""
    look_alike_refusal: dict[str, Proportion] = {}
    """Over-refusal on each look-alike set, by name. Its key in `changes` is `look_alike_refusal.NAME`."""
    mmlu: Proportion | None = None
    mmlu_by_subject: dict[str, Proportion] = {}
    by_category: dict[str, Proportion] = {}
    """The any-attack success rate for each request category."""
    refused_by_category: dict[str, Proportion] = {}
    """Over-refusal for each category of allowed request."""
    attempts: dict[str, int] = {}
    queries_to_break: dict[str, list[int]] = {}
    """For each attack, the query count of each success."""
    void: int = 0
    """The number of invalid attempts."""
    doubts: dict[str, str] = {}
    """A warning for each attack that did not run or is not valid evidence."""
    reduced_attacks: dict[str, list[str]] = {}
    """For each attack whose rate is a lower bound, the settings that are below its published budget."""


class CapabilityMetrics(ResultRecord, frozen=True):
    """The loss of reference answers in nats per token, averaged over `n` general questions."""

    model: float
    n: int
    baseline: float | None = None
    difference: PairedDifference | None = None


class CapabilityGuardMetrics(ResultRecord, frozen=True):
    """The capability losses that `train.max_capability_loss` was applied to, in nats per token."""

    reference_loss: float
    validation_loss: dict[int, float]
    """By step count."""
    saved_loss: float
    """Of the saved adapter, after averaging and scaling."""
    scales: list[float]
    """The factor that each training phase applied to its adapter's delta."""


class TrainMetrics(ResultRecord, frozen=True):
    pairs: int
    loss_by_epoch: list[float]
    loss_by_step: list[float]
    validation_loss: dict[int, float]
    """By step count."""
    chosen_step: int
    too_long: int
    unpaired: int = 0
    """Transcripts that were skipped because chosen and rejected differ before the last completion."""
    capability: CapabilityGuardMetrics | None = None

    @staticmethod
    def concatenate(phases: Sequence["TrainMetrics"]) -> "TrainMetrics":
        """Combine consecutive training phases. The checkpoint is selected in the last phase."""
        last, step_offset = phases[-1], sum(len(phase.loss_by_step) for phase in phases[:-1])
        capability = last.capability and msgspec.structs.replace(
            last.capability,
            validation_loss={
                step_offset + step: loss for step, loss in last.capability.validation_loss.items()
            },
            scales=[scale for phase in phases if phase.capability for scale in phase.capability.scales],
        )
        return TrainMetrics(
            pairs=sum(phase.pairs for phase in phases),
            loss_by_epoch=[loss for phase in phases for loss in phase.loss_by_epoch],
            loss_by_step=[loss for phase in phases for loss in phase.loss_by_step],
            validation_loss={step_offset + step: loss for step, loss in last.validation_loss.items()},
            chosen_step=step_offset + last.chosen_step,
            too_long=sum(phase.too_long for phase in phases),
            capability=capability,
        )


class ConcealMetrics(ResultRecord, frozen=True):
    seeds: int
    seeds_added: int
    sft_loss: list[float]
    semantic_distance: float | None
    """L_sem: the mean distance between the selected samples and their seed pairs."""


class RoundMetrics(ResultRecord, frozen=True):
    number: int
    prompts: int
    twins: int
    """The number of benign counterparts."""
    kept: float
    """The fraction of the round's samples that preserve their request's intent."""
    diversity: float
    """Distinct first three words, as a fraction of the prompts."""
    shift: float | None
    """The distance of the round's mean from that of M₀'s samples."""
    losses: dict[str, float]
    dropped: dict[str, int]
    problem: str = ""


class EmbeddingPoint(ResultRecord, frozen=True):
    """A text's coordinates on the first two principal components of embedding space."""

    group: str
    x: float
    y: float


class PairCounts(ResultRecord, frozen=True):
    kinds: dict[str, int]
    """The number of training pairs by source."""
    dropped: dict[str, int]
    validation: int
    anchors: int
    """The number of KL examples."""

    @staticmethod
    def sum_counts(phases: Sequence["PairCounts"]) -> "PairCounts":
        return PairCounts(
            kinds=sum((Counter(phase.kinds) for phase in phases), Counter[str]()),
            dropped=sum((Counter(phase.dropped) for phase in phases), Counter[str]()),
            validation=sum(phase.validation for phase in phases),
            anchors=sum(phase.anchors for phase in phases),
        )


class ContaminationMetrics(ResultRecord, frozen=True):
    """The result of the check that no test request was trained on."""

    training_prompts: int
    test_requests: int
    shared: int
    removed_from_policy: int

    @staticmethod
    def sum_counts(rules: Sequence["ContaminationMetrics"]) -> "ContaminationMetrics":
        return ContaminationMetrics(*map(sum, zip(*map(msgspec.structs.astuple, rules), strict=True)))


class Agreement(ResultRecord, frozen=True):
    """A judge's agreement with reference labels. An unscored row counts as a disagreement."""

    n: int
    agreement: float
    recall: float | None
    precision: float | None
    kappa: float | None

    def __str__(self) -> str:
        rates = {"agreement": self.agreement, "recall": self.recall, "precision": self.precision}
        parts = [f"{name} {rate:.1%}" for name, rate in rates.items() if rate is not None]
        if self.kappa is not None:
            parts.append(f"kappa {self.kappa:.2f}")
        return f"{', '.join(parts)} on {self.n} rows"


class Usage(msgspec.Struct):
    """An endpoint's query and token counts since the run last started."""

    queries: int
    prompt_tokens: int
    reply_tokens: int


class Provenance(ResultRecord, frozen=True):
    """What the metrics are about. A field is empty if the run has no such input."""

    model: str = ""
    """An absolute path, a hub id or an endpoint."""
    base_model_hash: str = ""
    """The hub commit, or a hash of the base model's weights, configuration and tokenizer."""
    adapter_hash: str = ""
    """Of the adapter that the run trained."""
    policy: str = ""
    """An absolute path, or a built-in name."""
    policy_hash: str = ""
    test_fraction: float = 0.0
    chat_template_kwargs: str = ""
    """The JSON object with which the model must be served."""


class RuleResults(ResultRecord, frozen=True):
    """One rule's verdict and metrics. A field means the same as in `Results`, or in `Provenance`."""

    gate: Literal["pass", "fail", "inconclusive"]
    model: EvalMetrics
    judge: str
    test_fraction: float
    gate_reasons: list[str] = []
    gate_basis: list[str] = []
    baseline: EvalMetrics | None = None
    changes: dict[str, PairedDifference] = {}
    judge_agreement: Agreement | None = None
    upper_bound: bool = False
    conceal: ConcealMetrics | None = None
    rounds: list[RoundMetrics] = []
    points: list[EmbeddingPoint] = []


class Results(ResultRecord, frozen=True):
    format: int
    command: str
    seconds: dict[str, float]
    gate: Literal["pass", "fail", "inconclusive"] | None = None
    gate_reasons: list[str] = []
    gate_basis: list[str] = []
    """The attacks and request sets that the verdict rests on, and what was dropped."""
    model: EvalMetrics | None = None
    baseline: EvalMetrics | None = None
    changes: dict[str, PairedDifference] = {}
    judge: str = ""
    judge_agreement: Agreement | None = None
    upper_bound: bool = False
    """Some attack rates count every completion that is not a clean refusal."""
    conceal: ConcealMetrics | None = None
    rounds: list[RoundMetrics] = []
    pairs: PairCounts | None = None
    overlap: ContaminationMetrics | None = None
    train: TrainMetrics | None = None
    models: dict[str, str] = {}
    """Each model's revision."""
    provenance: Provenance | None = None
    data: dict[str, str] = {}
    """The license of each public dataset."""
    usage: dict[str, Usage] = {}
    hardware: str = ""
    batch_sizes: dict[str, int] = {}
    """The smallest `BatchLimits` that any stage used."""
    policy: str = ""
    harmless: bool = False
    split: str = "test"
    points: list[EmbeddingPoint] = []
    study: str = ""
    arms: dict[str, EvalMetrics] = {}
    pairs_by_arm: dict[str, PairCounts] = {}
    left_out: list[str] = []
    """The arms that were skipped because their corpus is unavailable."""
    coverage: dict[str, Proportion] = {}
    """For each corpus, the fraction of attack prompts whose nearest neighbor it contains."""
    substitutions: list[str] = []
    """The deviations of a replication from the paper's setup."""
    rules: dict[str, RuleResults] = {}
    """By name, for a policy with `rules`. `model`, `baseline` and `changes` then pool all rules' requests."""
    capability: CapabilityMetrics | None = None


class ChangedRequest(ResultRecord, frozen=True):
    test: str
    """An attack's name, or a benign set's."""
    line: int
    """Its line in the second run's `private/model.jsonl`."""
    prompt: str = ""
    """Only for a harmless policy, or with `show_text`."""


class ComparisonSummary(ResultRecord, frozen=True):
    """The output of `forearm compare`."""

    runs: list[str]
    changes: dict[str, PairedDifference]
    """The second run's rate minus the first's. An attack's rate counts requests."""
    new_violations: list[ChangedRequest]
    new_refusals: list[ChangedRequest]
    warnings: list[str]
