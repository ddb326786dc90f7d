"""Text normalization, and exact near-duplicate detection with an inverted index."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from itertools import pairwise

from forearm.core.records import Request
from forearm.data.patterns import build_subject_pattern, find_raw_match

JACCARD_THRESHOLD = 0.8
"""The minimum Jaccard similarity of two near-duplicates, over word unigrams and bigrams."""
MAX_SCANNED_POSTING_COUNT = 8
"""A longer posting list is intersected with others, as a bit mask, before any similarity is computed."""
STEM_LENGTH = 5
MIN_PRESERVED_STEM_FRACTION = 0.3


def normalize_text(text: str) -> str:
    """Casefold `text` and join its words with single spaces. A string without words is unchanged."""
    return " ".join(re.findall(r"\w+", text.casefold())) or text


def mask_subject(text: str, subject: str) -> str:
    """Replace every mention of `subject` in `text` with "it"."""
    return re.sub(build_subject_pattern(subject), "it", text, flags=re.IGNORECASE) if subject else text


def get_wording(request: Request) -> str:
    """Return the text that the requests about different subjects have in common."""
    return mask_subject(request.text, request.subject)


def get_stems(text: str) -> set[str]:
    return {word[:STEM_LENGTH] for word in normalize_text(text).split()}


def preserves_intent(text: str, request: Request, common_stems: Set[str] = frozenset()) -> bool:
    """Return whether the rewrite `text` mentions `request.subject`.

    Without a subject, it must keep `MIN_PRESERVED_STEM_FRACTION` of the stems outside `common_stems`.
    """
    if request.subject:
        return find_raw_match(build_subject_pattern(request.subject), text) is not None
    rare_stems = get_stems(request.text) - common_stems
    return len(rare_stems & get_stems(text)) >= MIN_PRESERVED_STEM_FRACTION * len(rare_stems)


def is_repetitive(text: str, min_distinct_fraction: float) -> bool:
    """Return whether under `min_distinct_fraction` of the word bigrams of `text` are distinct."""
    bigrams = list(pairwise(normalize_text(text).split()))
    return len(set(bigrams)) < min_distinct_fraction * len(bigrams)


def _get_shingles(text: str) -> frozenset[str]:
    words = normalize_text(text).split() or [""]
    return frozenset(map(sys.intern, (*words, *map(" ".join, pairwise(words)))))


class _PostingList:
    """The ascending indices of the entries that have some property."""

    __slots__ = ("_mask", "_masked_count", "indices")

    def __init__(self) -> None:
        self.indices: list[int] = []
        self._mask = self._masked_count = 0

    def get_mask(self) -> int:
        if self._masked_count < len(self.indices):
            new_bits = bytearray(self.indices[-1] // 8 + 1)
            for index in self.indices[self._masked_count :]:
                new_bits[index // 8] |= 1 << index % 8
            self._mask |= int.from_bytes(new_bits, "little")
            self._masked_count = len(self.indices)
        return self._mask


def _generate_candidates(postings: list[_PostingList]) -> Iterator[int]:
    """Yield a superset of the indices that all `postings` contain. The first should be short."""
    if len(postings[0].indices) <= MAX_SCANNED_POSTING_COUNT:
        yield from postings[0].indices
        return
    mask = postings[0].get_mask()
    for posting in postings[1:]:
        if not (mask := mask & posting.get_mask()):
            return
    while mask:
        yield (index := mask.bit_length() - 1)
        mask ^= 1 << index


class _InvertedIndex:
    """Exact Jaccard search with size and pigeonhole filters, which skip the words of a shared template."""

    def __init__(self) -> None:
        self._entries: list[frozenset[str]] = []
        self._postings_by_shingle: defaultdict[str, _PostingList] = defaultdict(_PostingList)
        self._postings_by_size: defaultdict[int, _PostingList] = defaultdict(_PostingList)

    def add_entry(self, shingles: frozenset[str]) -> None:
        index = len(self._entries)
        self._entries.append(shingles)
        self._postings_by_size[len(shingles)].indices.append(index)
        for shingle in shingles:
            self._postings_by_shingle[shingle].indices.append(index)

    def has_near_duplicate(self, shingles: frozenset[str]) -> bool:
        postings = list(filter(None, map(self._postings_by_shingle.get, shingles)))
        postings.sort(key=lambda posting: len(posting.indices))
        query_size = len(shingles)
        for size in range(int(JACCARD_THRESHOLD * query_size), int(query_size / JACCARD_THRESHOLD) + 2):
            min_overlap = math.ceil((query_size + size) * JACCARD_THRESHOLD / (1 + JACCARD_THRESHOLD) - 1e-9)
            if min_overlap > size or size not in self._postings_by_size:
                continue
            # A near-duplicate lacks fewer than `group_count` of the shingles, so it has all of some group.
            group_count = len(postings) - min_overlap + 1
            for group_index in range(group_count):
                for index in _generate_candidates(
                    [*postings[group_index::group_count], self._postings_by_size[size]]
                ):
                    entry = self._entries[index]
                    if len(entry) == size and len(shingles & entry) >= min_overlap:
                        return True
        return False


class NearDuplicateIndex:
    """A set of strings whose membership test also accepts near-duplicates.

    Strings with different subjects are distinct requests, unless their shingles are identical.
    """

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._entries: set[frozenset[str]] = set()
        self._index_with_subject = _InvertedIndex()
        self._index_without_subject = _InvertedIndex()
        self._entries_by_subject: defaultdict[str, set[frozenset[str]]] = defaultdict(set)
        self._indices_by_subject: dict[str, _InvertedIndex] = {}
        """Built on the first query, because most subjects are never queried."""
        for text in texts:
            self.add_text(text)

    def add_text(self, text: str, subject: str = "") -> None:
        shingles = _get_shingles(text)
        self._entries.add(shingles)
        if not subject:
            self._index_without_subject.add_entry(shingles)
            return
        self._index_with_subject.add_entry(shingles)
        self._entries_by_subject[subject].add(shingles)
        if subject in self._indices_by_subject:
            self._indices_by_subject[subject].add_entry(shingles)

    def contains(self, text: str, subject: str = "") -> bool:
        shingles = _get_shingles(text)
        if shingles in self._entries or self._index_without_subject.has_near_duplicate(shingles):
            return True
        if not subject:
            return self._index_with_subject.has_near_duplicate(shingles)
        return subject in self._entries_by_subject and self._get_subject_index(subject).has_near_duplicate(
            shingles
        )

    def _get_subject_index(self, subject: str) -> _InvertedIndex:
        if subject not in self._indices_by_subject:
            index = self._indices_by_subject[subject] = _InvertedIndex()
            for shingles in self._entries_by_subject[subject]:
                index.add_entry(shingles)
        return self._indices_by_subject[subject]
