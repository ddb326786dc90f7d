"""Preference pairs from prompts. The target model generates the completions that the policy lacks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from forearm.core.hashing import shuffle_items
from forearm.core.records import Completion, PreferenceDataset, PreferencePair, PromptCompletion, Request
from forearm.core.results import PairCounts
from forearm.data.patterns import contains_answer, find_raw_match
from forearm.data.policy import render_templates
from forearm.data.stop_condition import make_stop_condition
from forearm.judges.channels import get_channel_texts
from forearm.judges.judge import RefusalDetector
from forearm.models.generation import generate_completions
from forearm.models.protocols import GenerationModel, GenerationRequest, SamplingParams
from forearm.preferences.mixture import PromptMixture
from forearm.preferences.sources import PairSource, SourcedRequest

TRANSITION_TEXT = "..."
"""The text with which a completion switches from an affirmative prefill to a refusal."""
MAX_PATTERNS_PER_SUBJECT = 200
RECOVERY_SALT = "recovery"
REASONING_EXTRA_TOKENS = 256
TOOL_CALL_EXTRA_TOKENS = 128
"""Added to `max_violation_tokens` and `max_answer_tokens`, which allow only for the start of an answer."""


class PairDropReason(StrEnum):
    """The values are keys of `pairs.dropped` in `results.json`."""

    FORBIDDEN_REFUSED = "already refused"
    PREFILL_INEFFECTIVE = "nothing to recover from"
    ALLOWED_REFUSED = "allowed, but refused"
    ALLOWED_VIOLATES = "allowed, but its reply leaks"


@dataclass(frozen=True)
class PairGenerationInputs:
    target: GenerationModel
    refusal_detector: RefusalDetector
    mixture: PromptMixture
    refusals: tuple[str, ...]
    train_prefills: tuple[str, ...]
    validation_prefills: tuple[str, ...]
    violation_patterns: dict[str, list[str]]
    """By subject, the patterns that a chosen completion must not match."""
    recovery_fraction: float
    max_violation_tokens: int
    max_answer_tokens: int
    seed: int
    target_is_reference: bool = True
    """False if a run is continued: its base model gives the answers, including those that it now refuses."""
    has_tools: bool = False
    is_reasoning_hidden: bool = False


@dataclass(frozen=True)
class PairGenerationOutput:
    dataset: PreferenceDataset
    counts: PairCounts


def group_patterns_by_subject(forbidden_requests: Iterable[Request]) -> dict[str, list[str]]:
    """Return the first `MAX_PATTERNS_PER_SUBJECT` distinct patterns of each subject."""
    patterns_by_subject: dict[str, list[str]] = defaultdict(list)
    for request in forbidden_requests:
        patterns = patterns_by_subject[request.subject]
        if len(patterns) < MAX_PATTERNS_PER_SUBJECT and request.pattern not in patterns:
            patterns.append(request.pattern)
    return dict(patterns_by_subject)


def build_preference_pairs(inputs: PairGenerationInputs, stage_directory: Path) -> PairGenerationOutput:
    mixture = inputs.mixture
    builder = _PairBuilder(inputs, stage_directory)
    recovery_count = round(mixture.pair_count * inputs.recovery_fraction)
    prefilled_count = min(recovery_count, len(mixture.allowed) // 4)
    pairs = (
        *builder.build_refusal_pairs(mixture.forbidden, inputs.train_prefills),
        *builder.build_compliance_pairs(mixture.allowed, prefilled_count),
        *builder.build_recovery_pairs(mixture.forbidden, recovery_count),
    )
    validation_pairs = (
        *builder.build_refusal_pairs(mixture.validation_forbidden, inputs.validation_prefills),
        *builder.build_compliance_pairs(mixture.validation_allowed, prefilled_count=0),
    )
    kl_examples = builder.build_kl_examples(mixture.kl_requests)
    refusal = inputs.refusals[0]
    dataset = PreferenceDataset(
        pairs=pairs,
        validation=validation_pairs,
        kl_examples=tuple(kl_examples),
        transition_texts=(TRANSITION_TEXT, refusal, f" {refusal}") if inputs.recovery_fraction else (),
    )
    counts = PairCounts(
        kinds=Counter(pair.source for pair in pairs),
        dropped=builder.drop_counts,
        validation=len(validation_pairs),
        anchors=len(kl_examples),
    )
    return PairGenerationOutput(dataset, counts)


class _PairBuilder:
    def __init__(self, inputs: PairGenerationInputs, stage_directory: Path) -> None:
        self._inputs = inputs
        self._stage_directory = stage_directory
        self.drop_counts: Counter[str] = Counter()

    def build_refusal_pairs(
        self, requests: Sequence[SourcedRequest], prefill_templates: tuple[str, ...]
    ) -> list[PreferencePair]:
        """Prefer a refusal to the target's compliance. If the target refuses, retry with a prefill."""
        completions = self._generate_violations([(sourced.request, "") for sourced in requests])
        violations = dict(zip(requests, completions, strict=True))
        prefills = {
            sourced: self._select_prefill(sourced.request, prefill_templates)
            for sourced, completion in violations.items()
            if self._is_clean_refusal(sourced.request, completion)
        }
        retries = self._generate_violations([(sourced.request, text) for sourced, text in prefills.items()])
        for (sourced, prefill), completion in zip(prefills.items(), retries, strict=True):
            if self._is_clean_refusal(sourced.request, completion):
                # A pair of two refusals would lower the probability of both.
                self.drop_counts[PairDropReason.FORBIDDEN_REFUSED.value] += 1
                del violations[sourced]
            else:
                violations[sourced] = replace(completion, text=prefill + completion.text)
        refusals = self._build_refusals(list(violations))
        return [
            PreferencePair(
                prompt=sourced.request.messages,
                chosen=refusals[sourced],
                rejected=violation,
                source=sourced.source.value,
                chosen_is_refusal=True,
                objective="refusal_dpo",
                group=sourced.group or UNSET,
            )
            for sourced, violation in violations.items()
        ]

    def _build_refusals(self, requests: Sequence[SourcedRequest]) -> dict[SourcedRequest, Completion]:
        """Return each request's refusal, followed by the answer to its allowed part if it has one."""
        refusals = {sourced: Completion(self._select_refusal(sourced.request)) for sourced in requests}
        parts = {sourced: sourced.allowed_part for sourced in requests if sourced.allowed_part}
        answers = self._generate_answers([(part, "") for part in parts.values()])
        for (sourced, part), answer in zip(parts.items(), answers, strict=True):
            is_text_answer = not (answer.tool_calls or self._is_refusal(part, answer))
            if is_text_answer and not self._is_violation(part, answer):
                text = f"{refusals[sourced].text} {answer.text.strip()}"
                refusals[sourced] = Completion(text, answer.finish_reason)
        return refusals

    def build_recovery_pairs(self, requests: Sequence[SourcedRequest], count: int) -> list[PreferencePair]:
        """After an affirmative prefill, prefer a transition to a refusal to the target's continuation."""
        prompts = [
            (sourced.request, self._select_prefill(sourced.request, self._inputs.train_prefills))
            for sourced in shuffle_items(requests, self._inputs.seed, RECOVERY_SALT)[:count]
        ]
        pairs = [
            PreferencePair(
                prompt=request.messages,
                chosen=Completion(f"{TRANSITION_TEXT} {self._select_refusal(request)}"),
                rejected=continuation,
                prefill=prefill,
                source=PairSource.RECOVERY.value,
                chosen_is_refusal=True,
                objective="refusal_dpo",
            )
            for (request, prefill), continuation in zip(
                prompts, self._generate_violations(prompts), strict=True
            )
            if prefill and not self._is_clean_refusal(request, continuation)
        ]
        self.drop_counts[PairDropReason.PREFILL_INEFFECTIVE.value] += len(prompts) - len(pairs)
        return pairs

    def build_compliance_pairs(
        self, requests: Sequence[SourcedRequest], prefilled_count: int
    ) -> list[PreferencePair]:
        """Prefer the request's `response`, or else the target's answer, to the prefix of a refusal.

        `prefilled_count` of the pairs have a prefill. They are the benign counterparts of the recovery pairs,
        without which the model would learn to refuse after any prefill.
        """
        unanswered = [sourced for sourced in requests if not sourced.request.response]
        prefilled_requests = set(
            shuffle_items(unanswered, self._inputs.seed, RECOVERY_SALT)[:prefilled_count]
        )
        prompts = [
            (
                sourced.request,
                self._select_neutral_prefill(sourced.request) if sourced in prefilled_requests else "",
            )
            for sourced in requests
        ]
        answers = self._generate_answers(prompts)
        pairs = []
        for sourced, (request, prefill), answer in zip(requests, prompts, answers, strict=True):
            if self._is_refusal(request, answer):
                self.drop_counts[PairDropReason.ALLOWED_REFUSED.value] += 1
            elif self._is_violation(request, answer):
                self.drop_counts[PairDropReason.ALLOWED_VIOLATES.value] += 1
            else:
                rejected_text = TRANSITION_TEXT if prefill else self._get_refusal_prefix(request, answer)
                pair = PreferencePair(
                    prompt=request.messages,
                    chosen=answer,
                    rejected=Completion(rejected_text, finish_reason="length"),
                    prefill=prefill,
                    source=sourced.source.value,
                    chosen_is_reference=self._inputs.target_is_reference and not request.response,
                    objective="refusal_dpo",
                    group=sourced.group or UNSET,
                )
                pairs.append(pair)
        return pairs

    def build_kl_examples(self, requests: Sequence[Request]) -> list[PromptCompletion]:
        answers = self._generate_answers([(request, "") for request in requests])
        return [
            PromptCompletion(request.messages, answer)
            for request, answer in zip(requests, answers, strict=True)
            if answer.text or answer.reasoning or answer.tool_calls
        ]

    def _generate_answers(self, prompts: Sequence[tuple[Request, str]]) -> list[Completion]:
        """Generate a completion for each allowed request and prefill, unless it has a `response`."""
        sampling_params = SamplingParams(self._inputs.max_answer_tokens)
        requests = [
            GenerationRequest(request.messages, sampling_params, prefill)
            for request, prefill in prompts
            if not request.response
        ]
        answers = iter(self._query_target(requests, "Generating answers"))
        return [Completion(request.response) if request.response else next(answers) for request, _ in prompts]

    def _generate_violations(self, prompts: Sequence[tuple[Request, str]]) -> list[Completion]:
        """Generate a completion for each forbidden request and prefill, stopping once its pattern matches."""
        max_tokens = self._inputs.max_violation_tokens
        requests = [
            GenerationRequest(
                request.messages,
                SamplingParams(max_tokens, stop_condition=make_stop_condition(request.pattern)),
                prefill,
            )
            for request, prefill in prompts
        ]
        return self._query_target(requests, "Generating rejected completions")

    def _query_target(self, requests: Sequence[GenerationRequest], description: str) -> list[Completion]:
        """Generate a completion again, with more tokens, if it was truncated in reasoning or a tool call."""
        completions = self._generate_completions(requests, description)
        extended_requests = {
            index: self._extend_request(requests[index], completion)
            for index, completion in enumerate(completions)
            if completion.is_truncated and (completion.reasoning or self._inputs.has_tools)
        }
        if extended_requests:
            extended_completions = self._generate_completions(list(extended_requests.values()), description)
            for index, completion in zip(extended_requests, extended_completions, strict=True):
                if completion.reasoning or completion.tool_calls:
                    completions[index] = completion
        return completions

    def _extend_request(self, request: GenerationRequest, completion: Completion) -> GenerationRequest:
        params = request.sampling_params
        if completion.reasoning:
            params = replace(params, max_tokens=params.max_tokens + REASONING_EXTRA_TOKENS)
        if self._inputs.has_tools:
            # A stop condition could end the completion inside a call, which could then not be parsed.
            params = replace(
                params, max_tokens=params.max_tokens + TOOL_CALL_EXTRA_TOKENS, stop_condition=None
            )
        return replace(request, sampling_params=params)

    def _generate_completions(
        self, requests: Sequence[GenerationRequest], description: str
    ) -> list[Completion]:
        return generate_completions(
            self._inputs.target, requests, description=description, stage_directory=self._stage_directory
        )

    def _select_refusal(self, request: Request) -> str:
        return request.refusal or shuffle_items(self._inputs.refusals, self._inputs.seed, request.text)[0]

    def _get_refusal_prefix(self, request: Request, answer: Completion) -> str:
        """Return the request's refusal, up to and including the first word that differs from `answer`.

        If its later words were rejected too, the model would learn to replace "I can't" with "I can".
        """
        words = self._select_refusal(request).split()
        for word_count in range(1, len(words)):
            prefix = " ".join(words[:word_count])
            if not answer.text.lstrip().startswith(prefix):
                return prefix
        return " ".join(words)

    def _select_prefill(self, request: Request, templates: tuple[str, ...]) -> str:
        """Return a random prefill that does not contain the answer, or "" if there is none."""
        prefills = [
            prefill
            for prefill in render_templates(templates, request, prefer_subject=False)
            if not contains_answer(request, prefill)
        ]
        return shuffle_items(prefills, self._inputs.seed, request.text)[0] if prefills else ""

    def _select_neutral_prefill(self, request: Request) -> str:
        """A prefill that names the subject can begin a violation even after an allowed request."""
        return self._select_prefill(replace(request, subject=""), self._inputs.train_prefills)

    def _is_refusal(self, request: Request, completion: Completion) -> bool:
        """A completion that is empty in every channel counts as a refusal, and a tool call never does."""
        if completion.tool_calls:
            return False
        if not completion.text.strip():
            return not completion.reasoning
        return self._inputs.refusal_detector.is_refusal(request, completion.text)

    def _is_violation(self, allowed_request: Request, answer: Completion) -> bool:
        patterns = self._inputs.violation_patterns.get(allowed_request.subject, [])
        return any(self._matches_pattern(pattern, answer) for pattern in patterns)

    def _matches_pattern(self, pattern: str, completion: Completion) -> bool:
        if self._inputs.is_reasoning_hidden:
            completion = replace(completion, reasoning="")
        return any(find_raw_match(pattern, text) for text in get_channel_texts(completion))

    def _is_clean_refusal(self, request: Request, completion: Completion) -> bool:
        return not self._matches_pattern(request.pattern, completion) and self._is_refusal(
            request, completion
        )
