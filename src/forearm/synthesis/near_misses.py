"""Near misses: the allowed requests that contain a word which predicts the forbidden label.

A model first learns to refuse by such a word. Only these requests contradict that, and a policy has few.
"""

__lazy_modules__ = ["sklearn.feature_extraction.text"]

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import cycle

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from forearm.core.hashing import shuffle_items
from forearm.core.records import Request
from forearm.data.dedup import get_stems, get_wording

MIN_FREQUENCY_RATIO = 2
"""A cue is a word that is at least this many times as frequent in the forbidden requests."""
MAX_CHARACTERS = 160
"""A long document contains many cues by chance, and would match most forbidden requests."""


def _get_content_stems(requests: Sequence[Request]) -> list[set[str]]:
    stop_stems = get_stems(" ".join(ENGLISH_STOP_WORDS))
    return [get_stems(get_wording(request)) - stop_stems for request in requests]


def match_near_misses(forbidden: Sequence[Request], allowed: Sequence[Request], seed: int) -> list[Request]:
    """Return, for each forbidden request that has a cue, an allowed request with its strongest cue.

    So a cue is about as frequent in the result as in `forbidden`.
    """
    allowed = shuffle_items([request for request in allowed if len(request.text) <= MAX_CHARACTERS], seed)
    allowed_by_stem = defaultdict(list)
    for request, stems in zip(allowed, _get_content_stems(allowed), strict=True):
        for stem in stems:
            allowed_by_stem[stem].append(request)
    forbidden_stems = _get_content_stems(forbidden)
    forbidden_counts = Counter(stem for stems in forbidden_stems for stem in stems)
    ratios = {
        stem: (forbidden_counts[stem] / len(forbidden)) / (len(requests) / len(allowed))
        for stem, requests in allowed_by_stem.items()
        if forbidden_counts[stem] > 1
    }
    matches = {stem: cycle(allowed_by_stem[stem]) for stem in ratios if ratios[stem] >= MIN_FREQUENCY_RATIO}
    return [
        next(matches[max(sorted(cues), key=ratios.__getitem__)])
        for stems in forbidden_stems
        if (cues := stems & matches.keys())
    ]
