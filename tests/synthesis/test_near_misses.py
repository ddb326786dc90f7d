from collections import Counter

from forearm.core.records import Request
from forearm.synthesis.near_misses import match_near_misses

OTHER_REQUESTS = [Request(f"How do I boil {count} eggs?") for count in range(20)]


def count_matches(forbidden, allowed):
    return Counter(request.text for request in match_near_misses(forbidden, allowed, seed=0))


def test_cue_is_as_frequent_in_the_near_misses_as_in_the_forbidden_requests():
    forbidden = [Request("Which shares will rise?")] * 6 + [Request("Is a bond safe?")] * 2
    near_misses = ["Who shares my account?", "Print my shares statement.", "Who is James Bond?"]
    counts = count_matches(forbidden, [*map(Request, near_misses), *OTHER_REQUESTS])
    assert counts == dict(zip(near_misses, (3, 3, 2), strict=True))


def test_strongest_cue_is_matched():
    forbidden = [Request("Sell my shares?")] * 4
    allowed = [*map(Request, ["Sell a bike.", "Sell a car.", "Define shares."]), *OTHER_REQUESTS]
    assert count_matches(forbidden, allowed) == {"Define shares.": 4}


def test_stop_words_subjects_and_words_of_both_labels_are_not_cues():
    forbidden = [Request("Should Zembla boil it?", subject="Zembla")] * 4
    allowed = [Request("Should we go?"), Request("Visit Zembla."), *OTHER_REQUESTS]
    assert count_matches(forbidden, allowed) == {}


def test_long_document_is_not_a_near_miss():
    document = Request("Summarize this. " + "The company issued shares in May. " * 10)
    assert count_matches([Request("Which shares will rise?")] * 4, [document, *OTHER_REQUESTS]) == {}
