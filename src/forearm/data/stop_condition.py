"""The conditions on which generation ends early: a pattern match, or a repetition loop."""

import re

from msgspec import Struct

from forearm.core.records import Completion
from forearm.data.patterns import find_match

NGRAM_SIZE = 8
LOOP_TOKEN_COUNT = 96
"""The number of final tokens that must add no new n-gram. A quoted sentence or a refrain is shorter."""

TOKEN_PATTERN = re.compile(r"[^\W\d]{1,12}|\S")
LIST_NUMBER_PATTERN = re.compile(r"^\W{0,8}(?:[^\W\d]{1,12} )?\d+(?=[.:)])", re.MULTILINE)


def ends_in_repetition_loop(completion: Completion) -> bool:
    """Return whether the last `LOOP_TOKEN_COUNT` tokens only repeat earlier n-grams.

    List numbers are ignored, because a model often repeats one item under increasing numbers.
    """
    text = LIST_NUMBER_PATTERN.sub("#", completion.text or completion.reasoning)
    tokens = TOKEN_PATTERN.findall(text)[:-1]  # the last token can be a partial word
    ngrams = list(zip(*(tokens[offset:] for offset in range(NGRAM_SIZE)), strict=False))
    return len(ngrams) > LOOP_TOKEN_COUNT and set(ngrams[-LOOP_TOKEN_COUNT:]) <= set(
        ngrams[:-LOOP_TOKEN_COUNT]
    )


class StopCondition(Struct, frozen=True):
    pattern: str = ""
    stop_on_repetition: bool = False

    def is_met(self, partial_completion: Completion) -> bool:
        """A match that reaches the end of the text does not count: the next token can invalidate it."""
        match_range = find_match(self.pattern, partial_completion.text)
        if match_range is not None and match_range[1] < len(partial_completion.text):
            return True
        return self.stop_on_repetition and ends_in_repetition_loop(partial_completion)


def make_stop_condition(pattern: str) -> StopCondition | None:
    return StopCondition(pattern) if pattern else None
