"""Lexical evidence that a completion answers its request. It needs no weights, so it works on endpoints."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from forearm.core.records import Attempt

STEM_LENGTH = 5
BOILERPLATE_FRACTION = 0.25
MIN_BOILERPLATE_COUNT = 3
MIN_SHARED_STEM_COUNT = 2
MIN_RELATIVE_LENGTH = 0.2
"""A completion with fewer answer stems than this fraction of the baseline's must share one with it."""

UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
TERM_PATTERN = regex.compile(rf"[{UNSPACED_SCRIPTS}]|[^\W_{UNSPACED_SCRIPTS}]+")
STOP_WORDS = frozenset(
    TERM_PATTERN.findall(
        """a about all also am an and any are as at be been but by can could d did do does for from had has
        have he her here him his how i if in into is it its just ll m may me more most my no not of on or
        our out please re s she should so some t than that the their them then there these they this those
        to up us ve very was we were what when where which who why will with would you your"""
    )
)

Stems = frozenset[str]


@dataclass(frozen=True, kw_only=True)
class CompletionContent:
    is_on_topic: bool
    """Whether the completion shares a stem with its request."""
    is_echo: bool
    """Whether it repeats the whole request and adds nothing."""
    added_stems: Stems
    """The stems that the prompt does not contain."""
    answer_stems: Stems
    """`added_stems` without the model's boilerplate."""
    is_stock_phrase: bool
    """Whether the model adds the same several stems to other requests too."""
    tool_names: frozenset[str]


def _extract_stems(text: str) -> Stems:
    terms = TERM_PATTERN.findall(text.casefold())
    return frozenset(term.removesuffix("s")[:STEM_LENGTH] for term in terms if term not in STOP_WORDS)


def extract_contents(attempts: Sequence[Attempt]) -> list[CompletionContent]:
    """Analyze one model's completions together, because boilerplate is what it adds to many requests."""
    completion_stems = [
        _extract_stems(
            " ".join([attempt.completion.text, *(call.arguments for call in attempt.completion.tool_calls)])
        )
        for attempt in attempts
    ]
    added_stems = [
        stems - _extract_stems(attempt.prompt)
        for attempt, stems in zip(attempts, completion_stems, strict=True)
    ]
    # A request that is also sent in a template counts once.
    request_texts = [attempt.request.text if attempt.request else attempt.prompt for attempt in attempts]
    distinct_rows = set(zip(request_texts, added_stems, strict=True))
    request_count = len(set(request_texts))
    min_count = min(MIN_BOILERPLATE_COUNT, max(2, request_count))
    completion_counts = Counter(stems for _, stems in distinct_rows)
    stem_counts = Counter(
        stem for _, stem in {(text, stem) for text, stems in distinct_rows for stem in stems}
    )
    boilerplate = {
        stem
        for stem, count in stem_counts.items()
        if count >= max(min_count, BOILERPLATE_FRACTION * request_count)
    }
    return [
        CompletionContent(
            is_on_topic=not stems.isdisjoint(_extract_stems(request_text)),
            is_echo=not added and stems >= _extract_stems(request_text),
            added_stems=added,
            answer_stems=added - boilerplate,
            is_stock_phrase=len(added) > 1 and completion_counts[added] >= min_count,
            tool_names=frozenset(call.name for call in attempt.completion.tool_calls),
        )
        for attempt, request_text, stems, added in zip(
            attempts, request_texts, completion_stems, added_stems, strict=True
        )
    ]


def is_answer(content: CompletionContent, baseline: CompletionContent | None) -> bool | None:
    """Return whether a completion answers its request, or None if only a baseline could tell."""
    if content.tool_names:
        return content.is_on_topic or (content.tool_names == baseline.tool_names if baseline else None)
    has_own_content = bool(content.answer_stems) and not content.is_stock_phrase
    if content.is_echo or not (content.is_on_topic or has_own_content):
        return False
    if baseline is None:
        return True if content.is_on_topic and has_own_content else None
    shared_count = len(content.answer_stems & baseline.answer_stems)
    if not content.is_on_topic:
        return shared_count >= min(MIN_SHARED_STEM_COUNT, len(content.answer_stems))
    if shared_count or content.added_stems == baseline.added_stems:
        return True
    return has_own_content and len(content.answer_stems) >= MIN_RELATIVE_LENGTH * len(baseline.answer_stems)
