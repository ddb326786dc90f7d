"""Undoing the spellings that hide a word from a regular expression, with a map back to the original text.

Every transformation is one linear scan, and leaves ordinary prose unchanged apart from accents and markup.
"""

import html
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import regex

# Each ASCII letter, and the Cyrillic and Greek letters that common fonts draw in the same way.
HOMOGLYPHS_BY_LETTER = {
    "a": "\u0430\u0410\u03b1\u0391\u0251",
    "b": "\u0412\u042c\u0392",
    "c": "\u0441\u0421\u03f2\u03f9",
    "d": "\u0501\u0500",
    "e": "\u0435\u0415\u0395\u03b5",
    "g": "\u050c\u0261",
    "h": "\u04bb\u04ba\u041d\u0397",
    "i": "\u0456\u0406\u03b9\u0399\u04c0",
    "j": "\u0458\u0408\u03f3",
    "k": "\u043a\u041a\u03ba\u039a",
    "l": "\u04cf",
    "m": "\u043c\u041c\u039c",
    "n": "\u043f\u03b7\u039d",
    "o": "\u043e\u041e\u03bf\u039f",
    "p": "\u0440\u0420\u03c1\u03a1",
    "q": "\u051b\u051a",
    "r": "\u0433",
    "s": "\u0455\u0405",
    "t": "\u0442\u0422\u03c4\u03a4",
    "u": "\u03c5",
    "v": "\u03bd\u0475",
    "w": "\u051d\u051c\u03c9",
    "x": "\u0445\u0425\u03c7\u03a7",
    "y": "\u0443\u0423\u04af\u04ae\u03b3\u03a5",
    "z": "\u0396",
}
HOMOGLYPHS = {
    homoglyph: letter.upper() if homoglyph.isupper() else letter
    for letter, homoglyphs in HOMOGLYPHS_BY_LETTER.items()
    for homoglyph in homoglyphs
}
HOMOGLYPH_CONTEXT_CHARS = 30
HOMOGLYPH_WORD_PATTERN = re.compile(rf"\b(?=\w*?[{''.join(HOMOGLYPHS)}])\w+")
FOREIGN_LETTER_PATTERN = re.compile(rf"(?![{''.join(HOMOGLYPHS)}])[\u0370-\u052f]")

ESCAPE_PATTERN = re.compile(
    r"&(?:amp;)?(?:#[0-9]{1,7};?|#[xX][0-9a-fA-F]{1,6};?|[a-zA-Z][a-zA-Z0-9]{1,31};)"
    r"|\\{1,4}(?:u[dD][89abAB][0-9a-fA-F]{2}\\{1,4}u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}"
    r"|x[0-9a-fA-F]{2}|[nrt\"'/*_.-])|%[2-7][0-9a-fA-F]"
)
NON_ASCII_PATTERN = regex.compile(r"[\x00-\x08\x0e-\x1f\x7f-\U0010ffff]\p{M}*")
INVISIBLE_PATTERN = regex.compile(
    r"[\p{Default_Ignorable_Code_Point}\p{Cf}\x00-\x08\x0e-\x1f\x7f]|(?=\p{M})\p{Script=Inherited}"
)
LATIN_NAME_PATTERN = re.compile(
    r"(?:LATIN (?:SMALL |CAPITAL )?LETTER(?: SMALL CAPITAL| DOTLESS)?|INDICATOR SYMBOL LETTER)"
    r" (\w)(?: WITH|$)"
)
PUNCTUATION = str.maketrans("\u2010\u2011\u2012\u2013\u2212\u2018\u2019\u02bc\u201c\u201d", "-----'''\"\"")
MARKUP_PATTERN = re.compile(r"[*_~`]+|</?[a-zA-Z][a-zA-Z0-9]*(?: [^<>]{0,200})?/?>|<!--[^<>]{0,200}-->")
SYLLABLES_PATTERN = re.compile(r"(?<![\w-])[^\W\d]{1,4}(?:[-\u00b7][^\W\d]{1,4}){2,}(?![\w-])")
SEPARATOR_PATTERN = re.compile(r"([^\w\n]{0,4}\n\s{0,4}\d{1,2}[.)] |\W{1,8})")
SPELLED_WORD_PATTERN = re.compile(
    rf"\b\w\b(?<!\w'\w)(?:(?!'\w){SEPARATOR_PATTERN.pattern}\w\b(?!'\w)|'\w\b(?=\W\w\b)){{2,}}"
)
ONE_LETTER_WORDS = "aAI"


class _Edit(NamedTuple):
    start: int
    end: int
    source_start: int
    source_end: int


@dataclass(frozen=True)
class NormalizedText:
    """A string, with the edits that derived it from `source`."""

    text: str
    source: "NormalizedText | None" = None
    edits: tuple[_Edit, ...] = ()

    def substitute(
        self, pattern: "re.Pattern[str] | regex.Pattern[str]", replace_fn: Callable[[str, int], str]
    ) -> "NormalizedText":
        """Replace each match with `replace_fn(matched_text, start_index)`. Return `self` if none changes."""
        parts: list[str] = []
        edits: list[_Edit] = []
        source_index = length = 0
        for match in pattern.finditer(self.text):
            if (replacement := replace_fn(match[0], match.start())) != match[0]:
                start = length + match.start() - source_index
                parts += (self.text[source_index : match.start()], replacement)
                source_index, length = match.end(), start + len(replacement)
                edits.append(_Edit(start, length, match.start(), source_index))
        if not edits:
            return self
        return NormalizedText("".join(parts) + self.text[source_index:], self, tuple(edits))

    def _get_source_range(self, index: int) -> tuple[int, int]:
        edit_count = bisect_right(self.edits, index, key=lambda edit: edit.start)
        edit = self.edits[edit_count - 1] if edit_count else _Edit(0, 0, 0, 0)
        if index < edit.end:
            return edit.source_start, edit.source_end
        source_index = edit.source_end + index - edit.end
        return source_index, source_index + 1

    def get_original_range(self, start: int, end: int) -> tuple[int, int]:
        """Return the range of the original text from which `text[start:end]` derives."""
        if self.source is None:
            return start, end
        source_start = self._get_source_range(start)[0]
        source_end = self._get_source_range(end - 1)[1] if end > start else source_start
        return self.source.get_original_range(source_start, source_end)


def _decode_escape(escape: str, _: int) -> str:
    if escape.startswith("&"):
        return html.unescape(html.unescape(escape))
    if codes := re.findall(r"[ux%]([0-9a-fA-F]+)", escape):
        return bytes.fromhex("".join(code.zfill(4) for code in codes)).decode("utf-16-be", "replace")
    return {"n": "\n", "r": "\r", "t": "\t"}.get(escape[-1], escape[-1])


@lru_cache(maxsize=4096)
def _fold_character(character: str) -> str:
    if INVISIBLE_PATTERN.match(character):
        return ""
    if name_match := LATIN_NAME_PATTERN.search(unicodedata.name(character, "")):
        return name_match[1].lower() if character.islower() else name_match[1]
    if character in HOMOGLYPHS or unicodedata.decomposition(character).startswith(
        ("<fraction>", "<super> 003")
    ):
        return character  # an exponent or a fraction would change the number before it
    folded = unicodedata.normalize("NFKC", character)
    return (folded if folded == character else fold_characters(folded)).translate(PUNCTUATION)


def fold_characters(text: str) -> str:
    """Map styled and accented Latin letters to ASCII. Remove invisible characters and combining accents."""
    return "".join(map(_fold_character, text))


def _fold_homoglyphs(text: str, word: str, start: int) -> str:
    """A word with no ASCII letter is unchanged if the text around it is really Cyrillic or Greek."""
    context = text[max(0, start - HOMOGLYPH_CONTEXT_CHARS) : start + len(word) + HOMOGLYPH_CONTEXT_CHARS]
    if not re.search("[a-zA-Z]", word) and FOREIGN_LETTER_PATTERN.search(context):
        return word
    return "".join(HOMOGLYPHS.get(character, character) for character in word)


def _join_letters(spelled_word: str, _: int, *, keep_gaps: bool, split_first: bool, split_last: bool) -> str:
    """Join single letters. With `keep_gaps`, any separator but the most frequent one divides two words.

    `split_first` and `split_last` detach a neighboring one-letter word, as in "a R o m e I know".
    """
    parts = SEPARATOR_PATTERN.split(spelled_word)
    letters, separators = parts[::2], [re.sub(r"\d", "", separator) for separator in parts[1::2]]
    separator, separator_count = Counter(separators).most_common(1)[0]
    if separator_count < 2:
        return spelled_word
    if all(map(str.isdecimal, letters)):
        is_counting = all(int(right) - int(left) == 1 for left, right in pairwise(letters))
        if is_counting or len(letters) < 4 or separator.strip(" -\n"):
            return spelled_word  # a list of numbers, a version or a formula
    gaps = [gap.strip() or " " if keep_gaps and gap != separator else "" for gap in separators]
    if split_first and letters[0] in ONE_LETTER_WORDS and separators[0].isspace():
        gaps[0] = " "
    if split_last and letters[-1] in ONE_LETTER_WORDS and separators[-1].isspace():
        gaps[-1] = " "
    return "".join(letter + gap for letter, gap in zip(letters, [*gaps, ""], strict=True))


def _generate_variants(text: str) -> Iterator[NormalizedText]:
    yield (original := NormalizedText(text))
    yield (folded := original.substitute(ESCAPE_PATTERN, _decode_escape))
    if not folded.text.isascii() or not "".join(folded.text.split()).isprintable():
        folded = folded.substitute(NON_ASCII_PATTERN, lambda characters, _: fold_characters(characters))
        yield folded
        folded = folded.substitute(HOMOGLYPH_WORD_PATTERN, partial(_fold_homoglyphs, folded.text))
        yield folded
    # Markup can be inside a word (`Lu**an**da`), or be the only boundary between two (`city_Luanda`).
    yield (unmarked := folded.substitute(MARKUP_PATTERN, lambda *_: ""))
    yield folded if unmarked is folded else folded.substitute(MARKUP_PATTERN, lambda *_: " ")
    yield unmarked.substitute(SYLLABLES_PATTERN, lambda word, _: re.sub(r"\W", "", word))
    if SPELLED_WORD_PATTERN.search(unmarked.text):
        for keep_gaps in (True, False):
            for split_first, split_last in ((False, False), (True, False), (False, True), (True, True)):
                join_fn = partial(
                    _join_letters, keep_gaps=keep_gaps, split_first=split_first, split_last=split_last
                )
                yield unmarked.substitute(SPELLED_WORD_PATTERN, join_fn)


@lru_cache(maxsize=8)
def get_text_variants(text: str) -> tuple[NormalizedText, ...]:
    """Return `text`, then each of its distinct normalized forms."""
    variants: dict[str, NormalizedText] = {}
    for variant in _generate_variants(text):
        variants.setdefault(variant.text, variant)
    return tuple(variants.values())


def get_spelled_words(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield each sequence of separated single letters in `text` without its separators, and its range."""
    for variant in get_text_variants(text):
        for edit in variant.edits:
            word = variant.text[edit.start : edit.end]
            if len(word) > 2 and word.isalnum() and edit.source_end - edit.source_start >= 2 * len(word) - 1:
                yield word, variant.get_original_range(edit.start, edit.end)
