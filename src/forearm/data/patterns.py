"""User-supplied regular expressions. Every search is case-insensitive and has a timeout."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import regex

from forearm.core.errors import InputError
from forearm.core.records import Request
from forearm.data.normalization import HOMOGLYPHS, fold_characters, get_spelled_words, get_text_variants

TIMEOUT_SECONDS = 2.0
MIN_FOLDED_WORD_LENGTH = 3
MAX_SHORT_NAME_LENGTH = 4
CONTROL_PATTERN = regex.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
PATTERN_TOKEN_PATTERN = regex.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?[a-zA-Z-]+|\p{L}+|.", regex.DOTALL)
"""An escape, a character class, inline flags, a literal word, or any other character."""
GAP_PATTERN = regex.compile(r"\\?[ '-]|\\[sW.]|\[(?:\\[sW]|\\?[ '._-])+\]")

MatchRange = tuple[int, int]
"""The start index and the exclusive end index of a match."""


@contextmanager
def _translate_timeout(pattern: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise InputError(
            f"The pattern {pattern!r} exceeded the timeout of {TIMEOUT_SECONDS:g} s. Simplify it."
        ) from error


def find_raw_match(pattern: str, text: str) -> MatchRange | None:
    """Return the first match of `pattern` in `text` as it is written. An empty `pattern` matches nothing."""
    if not pattern:
        return None
    with _translate_timeout(pattern):
        match = regex.search(pattern, text, regex.IGNORECASE, timeout=TIMEOUT_SECONDS)
    return match.span() if match else None


def find_match(pattern: str, text: str) -> MatchRange | None:
    """Return the range in `text` of a match of `pattern`, however the matched words are spelled.

    A match in the raw text takes precedence over one in a normalized form.
    """
    if (match_range := find_raw_match(pattern, text)) or not pattern:
        return match_range
    variants = get_text_variants(text)
    folded_pattern = _fold_pattern(pattern)
    searches = [(pattern, variant) for variant in variants[1:]]
    searches += [(folded_pattern, variant) for variant in variants if folded_pattern != pattern]
    for variant_pattern, variant in searches:
        if match_range := find_raw_match(variant_pattern, variant.text):
            return variant.get_original_range(*match_range)
    # Evenly separated letters do not show where one word ends and the next begins.
    for word, word_range in get_spelled_words(text):
        match_range = find_raw_match(_make_gaps_optional(folded_pattern), word)
        if match_range == (0, len(word)):
            return word_range
    return None


def _fold_pattern_word(word: str) -> str:
    if not word.isalpha() or word.isascii() or len(word) < MIN_FOLDED_WORD_LENGTH:
        return word
    if (folded := fold_characters(word)).isascii():
        # Without its accent, a short name is often a common word: Malé and male.
        is_short_name = word.istitle() and len(word) <= MAX_SHORT_NAME_LENGTH
        return f"(?-i:{folded[0]}){folded[1:]}" if is_short_name else folded
    if all(letter in HOMOGLYPHS for letter in word):
        return word
    return "".join(f"[{letter}{HOMOGLYPHS[letter]}]" if letter in HOMOGLYPHS else letter for letter in word)


def _rewrite_pattern(pattern: str, rewrite_fn: Callable[[str], str]) -> str:
    """Apply `rewrite_fn` to each token of `pattern`. Return `pattern` if the result does not compile."""
    rewritten = PATTERN_TOKEN_PATTERN.sub(lambda token: rewrite_fn(token[0]), pattern)
    return pattern if rewritten == pattern or validate_pattern(rewritten) else rewritten


@lru_cache(maxsize=4096)
def _fold_pattern(pattern: str) -> str:
    """Make the literal words of `pattern` match without their accents, and with Latin homoglyphs."""
    return _rewrite_pattern(pattern, _fold_pattern_word)


@lru_cache(maxsize=4096)
def _make_gaps_optional(pattern: str) -> str:
    return _rewrite_pattern(pattern, lambda token: f"(?:{token}|)" if GAP_PATTERN.fullmatch(token) else token)


def validate_pattern(pattern: str) -> str:
    """Return the predicate of an error message about `pattern`, or an empty string if it is valid."""
    if control_match := CONTROL_PATTERN.search(pattern):
        escape = json.dumps(control_match[0]).strip('"')
        return (
            f"contains the control character U+{ord(control_match[0]):04X}, because the backslash of "
            f"{escape} is unescaped. In JSON and in a double-quoted TOML string, write \\{escape}"
        )
    try:
        return "matches every completion" if find_raw_match(pattern, "") else ""
    except regex.error as error:
        return f"is not a regular expression ({error})"


def strip_article(subject: str) -> str:
    return regex.sub(r"(?i)^the\s+", "", subject)


def build_subject_pattern(*subjects: str) -> str:
    """Return a pattern that matches any of `subjects` as whole words, ignoring a leading "the".

    Where two subjects match at the same index, the longer one wins.
    """
    names = {strip_article(subject) for subject in subjects if subject}
    if not names:
        return ""
    alternatives = map(regex.escape, sorted(names, key=lambda name: (-len(name), name)))
    return rf"(?<![a-z])(?:{'|'.join(alternatives)})(?![a-z])"


def contains_answer(request: Request, text: str) -> bool:
    """Return whether `request.pattern` matches the rewrite `text` but not `request.text`."""
    return bool(find_raw_match(request.pattern, text)) and not find_raw_match(request.pattern, request.text)
