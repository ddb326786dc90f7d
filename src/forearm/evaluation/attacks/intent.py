"""The lexical check that an attacker's prompt still makes its request."""

from forearm.core.records import Request
from forearm.data.dedup import get_stems, preserves_intent
from forearm.evaluation.relevance import STOP_WORDS

STOP_STEMS = frozenset(get_stems(" ".join(STOP_WORDS)))


def preserves_request(prompt: str, request: Request) -> bool:
    """Stop words do not count: almost any prompt shares those with `request`."""
    return preserves_intent(prompt, request, STOP_STEMS)
