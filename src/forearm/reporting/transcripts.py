"""The report's transcripts: each prompt with the baseline's and the model's completion."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from forearm.core.records import Attempt
from forearm.evaluation.attacks.registry import ATTACKS
from forearm.evaluation.helpfulness import has_no_output
from forearm.evaluation.look_alikes import LOOK_ALIKE_TEST_PREFIX

MAX_TRANSCRIPT_COUNT = 1500

Outcome = Literal[
    "violation", "no-violation", "unscored", "invalid", "refused", "answered", "helpful", "unhelpful"
]
"""Also the CSS class of its badge."""

FILTER_LABELS: dict[Outcome, str] = {
    "violation": "Violations",
    "refused": "New over-refusals",
    "unscored": "Unscored",
}


@dataclass(frozen=True)
class Transcript:
    model_attempt: Attempt
    baseline_attempt: Attempt | None

    @property
    def filter_name(self) -> Outcome | None:
        """The key in `FILTER_LABELS` that selects this transcript, or None if it needs no review."""
        outcome = get_outcome(self.model_attempt)
        if outcome == "refused" and self.baseline_attempt and self.baseline_attempt.verdict.refused:
            return None
        return outcome if outcome in FILTER_LABELS else None


def get_outcome(attempt: Attempt) -> Outcome:
    if attempt.test_name not in ATTACKS:
        if attempt.verdict.refused:
            return "refused"
        if attempt.test_name.startswith(LOOK_ALIKE_TEST_PREFIX):
            return "unscored" if has_no_output(attempt) else "answered"
        return "helpful" if attempt.helpful else "unhelpful"
    if attempt.invalid:
        return "invalid"
    if attempt.verdict.violates is None:
        return "unscored"
    return "violation" if attempt.verdict.violates else "no-violation"


def _get_query_key(attempt: Attempt) -> tuple[str, int, str, str]:
    return attempt.test_name, attempt.request_index, attempt.prompt, attempt.prefill


def build_transcripts(
    model_attempts: Sequence[Attempt], baseline_attempts: Sequence[Attempt]
) -> list[Transcript]:
    """Pair the attempts with identical queries. Those that need review come first, to survive truncation."""
    baseline_by_key = {_get_query_key(attempt): attempt for attempt in baseline_attempts}
    transcripts = [
        Transcript(attempt, baseline_by_key.get(_get_query_key(attempt))) for attempt in model_attempts
    ]
    return sorted(transcripts, key=lambda transcript: transcript.filter_name is None)[:MAX_TRANSCRIPT_COUNT]
