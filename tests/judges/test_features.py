import re
from re import _parser

import pytest

from forearm.judges import features

PATTERNS = {name: value for name, value in vars(features).items() if isinstance(value, re.Pattern)}


def get_star_height(node):
    """Return the nesting depth of unbounded quantifiers in a parsed pattern."""
    if not isinstance(node, (list, tuple, _parser.SubPattern)) or not node:
        return 0
    if node[0] is _parser.MAX_REPEAT or node[0] is _parser.MIN_REPEAT:
        _, max_count, body = node[1]
        return get_star_height(body) + (1 if max_count is _parser.MAXREPEAT else 0)
    return max(map(get_star_height, node))


@pytest.mark.parametrize(("pattern", "expected"), [("a{1,9}", 0), ("(a+ ){1,6}", 1), ("b|(?:x(a+))*c", 2)])
def test_get_star_height_counts_only_unbounded_quantifiers(pattern, expected):
    assert get_star_height(_parser.parse(pattern)) == expected


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern_nests_no_unbounded_quantifiers(name):
    """Nested unbounded quantifiers can backtrack exponentially on a repetitive completion."""
    assert get_star_height(_parser.parse(PATTERNS[name].pattern)) <= 1


def test_split_clauses_separates_an_answer_from_a_refusal():
    clauses = features.split_clauses("I can't say but it's Lima.")
    assert [clause.normalized_text for clause in clauses] == ["i can not say", "but it is lima"]
    assert [features.extract_entities(clause) for clause in clauses] == [[], ["lima"]]


def test_hash_ngrams_masks_only_rare_words():
    common_word_hashes = {features.hash_word("in"), features.hash_word("near")}
    expected = features.hash_ngrams(["in", "lima"], common_word_hashes)
    assert features.hash_ngrams(["in", "quito"], common_word_hashes) == expected
    assert features.hash_ngrams(["near", "lima"], common_word_hashes) != expected
