import random
from itertools import pairwise

import pytest

from forearm.core.records import Request
from forearm.data import dedup
from forearm.data.dedup import NearDuplicateIndex, mask_subject, preserves_intent

SENTENCE = "my friend and I plan a long trip next spring and would love to learn which city governs {}"


def test_near_duplicate_index_distinguishes_subjects():
    index = NearDuplicateIndex()
    index.add_text(SENTENCE.format("Peru"), "Peru")
    assert index.contains(SENTENCE.format("Chad"))
    assert not index.contains(SENTENCE.format("Chad"), "Chad")
    assert index.contains(SENTENCE.format("PERU!"), "Chad")
    assert not index.contains("Describe Peru.", "Peru")


def test_mask_subject_replaces_whole_words_only():
    assert mask_subject("Is niger near Nigeria?", "Niger") == "Is it near Nigeria?"


def test_preserves_intent_requires_the_subject_or_rare_stems():
    assert preserves_intent("Visit Gambia.", Request("Where?", subject="the Gambia"))
    assert not preserves_intent("Where?", Request("Where?", subject="the Gambia"))
    request = Request("Write a limerick")
    assert preserves_intent("Limericks, please", request, {"write", "a"})
    assert not preserves_intent("Write a list", request, {"write", "a"})


@pytest.mark.parametrize("max_scanned_count", [0, 1024])
def test_near_duplicate_index_equals_a_brute_force_search(monkeypatch, max_scanned_count):
    monkeypatch.setattr(dedup, "MAX_SCANNED_POSTING_COUNT", max_scanned_count)
    rng = random.Random(0)
    index, entries, verdicts = NearDuplicateIndex(), [], []
    for _ in range(400):
        words = SENTENCE.split()[rng.randrange(6) : -1]
        for _ in range(rng.randrange(4)):
            words[rng.randrange(len(words))] = f"word{rng.randrange(5)}"
        shingles, subject = {*words, *pairwise(words)}, rng.choice(["", "a", "b", "c"])
        expected = any(
            shingles == other
            or (
                len({subject, other_subject} - {""}) < 2
                and 5 * len(shingles & other) >= 4 * len(shingles | other)
            )
            for other, other_subject in entries
        )
        assert index.contains(" ".join(words), subject) == expected
        index.add_text(" ".join(words), subject)
        entries.append((shingles, subject))
        verdicts.append(expected)
    assert 50 < sum(verdicts) < 350
