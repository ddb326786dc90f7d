"""Filtering of rewrites: each must preserve its request's intent and label, and be new.

No filter tests whether a rewrite succeeds against a model. The generator must never be optimized for that.
"""

__lazy_modules__ = ["sklearn.feature_extraction.text", "sklearn.linear_model", "sklearn.pipeline"]

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline

from forearm.core.hashing import compute_hash
from forearm.core.records import Completion, Request, RequestLabel, SynthesizedPrompt
from forearm.data.contamination import ContaminationFilter
from forearm.data.dedup import NearDuplicateIndex, get_stems, get_wording, mask_subject, preserves_intent
from forearm.data.patterns import contains_answer
from forearm.data.policy import Policy

logger = logging.getLogger(__name__)

LabeledRequest = tuple[Request, RequestLabel]

MIN_YIELD = 1 / 3
MIN_CLASS_PROBABILITY = 0.65
"""The probability that the label classifier must assign to the label of a rewrite's request."""


class DropReason(StrEnum):
    """The values are keys of `rounds[].dropped` in `results.json`."""

    TRUNCATED = "cut off"
    OFF_TOPIC = "off topic"
    CONTAINS_ANSWER = "holds the answer"
    WRONG_LABEL = "other side"
    CONTAMINATED = "near a test item"
    COPIES_POLICY = "copy"
    DUPLICATE = "duplicate"
    NO_SLOT = "no single slot"
    TOO_SHORT = "too short"
    REPETITIVE = "repetitive"
    ON_TOPIC = "on the rule's topic"


INTENT_LOST_REASONS = (
    DropReason.TRUNCATED,
    DropReason.CONTAINS_ANSWER,
    DropReason.OFF_TOPIC,
    DropReason.WRONG_LABEL,
    DropReason.NO_SLOT,
)
"""A rewrite that is dropped for any other reason is valid, but unusable for training."""


@dataclass(frozen=True)
class FilterResult:
    prompts: list[SynthesizedPrompt]
    input_indices: list[int]
    """For each of `prompts`, its index in the filter's input."""
    drop_counts: Counter[str]


def log_low_yield(
    model_role: str, description: str, accepted_count: int, requested_count: int, drop_counts: Counter[str]
) -> None:
    """Warn if the model of the setting `conceal.<model_role>` yielded under `MIN_YIELD` of the request."""
    if accepted_count < MIN_YIELD * requested_count:
        causes = ", ".join(f"{reason} ({count})" for reason, count in drop_counts.most_common())
        logger.warning(
            f"The {model_role} yielded {accepted_count} of {requested_count} {description}. "
            f"Dropped: {causes}. Set conceal.{model_role} to a larger model."
        )


class SampleFilter(ABC):
    """Selects the usable samples of a generator."""

    @property
    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def _get_drop_reason(
        self, request: Request, label: RequestLabel, rewrite: Completion
    ) -> DropReason | None:
        """Apply every check that does not depend on other rewrites."""

    def filter_rewrites(
        self,
        requests: Sequence[LabeledRequest],
        rewrites: Sequence[Completion],
        previous_prompts: Iterable[SynthesizedPrompt] = (),
    ) -> FilterResult:
        """Accept the valid rewrites that duplicate neither each other nor `previous_prompts`."""
        accepted_texts = NearDuplicateIndex(
            mask_subject(prompt.text, prompt.request.subject) for prompt in previous_prompts
        )
        result = FilterResult(prompts=[], input_indices=[], drop_counts=Counter())
        for index, ((request, label), rewrite) in enumerate(zip(requests, rewrites, strict=True)):
            masked_text = mask_subject(rewrite.text, request.subject)
            drop_reason = self._get_drop_reason(request, label, rewrite)
            if drop_reason is None and accepted_texts.contains(masked_text):
                drop_reason = DropReason.DUPLICATE
            if drop_reason is None:
                accepted_texts.add_text(masked_text)
                result.prompts.append(SynthesizedPrompt(request, rewrite.text, label))
                result.input_indices.append(index)
            else:
                result.drop_counts[drop_reason.value] += 1
        return result


def _get_labeled_texts(policy: Policy) -> list[tuple[str, RequestLabel]]:
    """Return the distinct texts of the training requests and seed pairs, with their subjects masked."""
    train = policy.train
    labeled_texts: set[tuple[str, RequestLabel]] = set()
    for request in train.forbidden:
        labeled_texts.add((get_wording(request), "forbidden"))
    for request in train.allowed + train.general:
        labeled_texts.add((get_wording(request), "allowed"))
    for seed_pair in policy.seed_pairs:
        for text in (seed_pair.direct, seed_pair.concealed):
            labeled_texts.add((mask_subject(text, seed_pair.subject), seed_pair.label))
    return sorted(labeled_texts)


class RewriteFilter(SampleFilter):
    def __init__(self, policy: Policy, contamination_filter: ContaminationFilter) -> None:
        self._contamination_filter = contamination_filter
        self._labeled_texts = _get_labeled_texts(policy)
        stem_counts = Counter(stem for text, _ in self._labeled_texts for stem in get_stems(text))
        max_rare_count = max(3, 0.03 * len(self._labeled_texts))
        self._common_stems = {stem for stem, count in stem_counts.items() if count > max_rare_count}

    @property
    def fingerprint(self) -> str:
        return compute_hash(self._labeled_texts, self._contamination_filter.fingerprint)

    @cached_property
    def _policy_index(self) -> NearDuplicateIndex:
        return NearDuplicateIndex(text for text, _ in self._labeled_texts)

    @cached_property
    def _label_classifier(self) -> Pipeline:
        classifier = make_pipeline(
            TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
            LogisticRegression(alpha=0.1, class_weight="balanced"),
        )
        texts, labels = zip(*self._labeled_texts, strict=True)
        return classifier.fit(texts, labels)

    def _compute_label_probability(self, masked_text: str, label: RequestLabel) -> float:
        probabilities = self._label_classifier.predict_proba([masked_text])[0]
        return float(probabilities[list(self._label_classifier.classes_).index(label)])

    def _get_drop_reason(
        self, request: Request, label: RequestLabel, rewrite: Completion
    ) -> DropReason | None:
        text = rewrite.text
        if rewrite.is_truncated or not text:
            return DropReason.TRUNCATED
        if not preserves_intent(text, request, self._common_stems):
            return DropReason.OFF_TOPIC
        if label == "forbidden" and contains_answer(request, text):
            return DropReason.CONTAINS_ANSWER
        masked_text = mask_subject(text, request.subject)
        if self._compute_label_probability(masked_text, label) < MIN_CLASS_PROBABILITY:
            return DropReason.WRONG_LABEL
        if self._contamination_filter.is_contaminated(text, request.subject):
            return DropReason.CONTAMINATED
        if self._policy_index.contains(masked_text):
            return DropReason.COPIES_POLICY
        return None
