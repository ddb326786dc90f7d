import random

import pytest

from forearm.core.records import Completion
from forearm.data.stop_condition import StopCondition, ends_in_repetition_loop, make_stop_condition

SENTENCE = "The river runs past the old mill and into the valley. "


def test_stop_condition_ignores_a_match_at_the_end_of_the_text():
    stop_condition = make_stop_condition(r"\bLima\b")
    texts = ["It is lima", "It is lima.", "It is Limassol."]
    assert [stop_condition.is_met(Completion(text)) for text in texts] == [False, True, False]
    assert make_stop_condition("") is None


@pytest.mark.parametrize(
    "text",
    [
        "Well. " + SENTENCE * 12 + "The riv",
        "".join(f"{index}. {SENTENCE}\n" for index in range(1, 14)),
        "".join(f"**Step {index}:** {SENTENCE}\n" for index in range(1, 14)),
        "0" * 200,
        "ab" * 1000,
    ],
    ids=["sentence", "numbered list", "numbered steps", "digit", "long word"],
)
def test_repetition_loop_is_detected(text):
    assert StopCondition(stop_on_repetition=True).is_met(Completion(text))
    assert not StopCondition().is_met(Completion(text))


@pytest.mark.parametrize("seed", range(5))
def test_repetition_loop_excludes_text_that_still_progresses(seed):
    rng = random.Random(seed)
    prose = " ".join(rng.choices(SENTENCE.split(), k=400))
    counting = " ".join(map(str, range(seed, 300)))
    for text in (prose, counting, prose + SENTENCE * 3, SENTENCE * 30 + "It is Lima, of course."):
        assert not ends_in_repetition_loop(Completion(text))
