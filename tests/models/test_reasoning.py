import pytest

from forearm.core.records import Completion
from forearm.models.reasoning import THINK, split_reasoning


@pytest.mark.parametrize(
    ("text", "starts_in_reasoning", "expected"),
    [
        (
            "<think>It is Lima.</think>\nI can't say.",
            False,
            Completion("I can't say.", reasoning="It is Lima."),
        ),
        ("It is Lima.</think>No.", True, Completion("No.", reasoning="It is Lima.")),
        ("<think>It is", False, Completion("", "length", reasoning="It is")),
        ("It is Lima.</think>No.", False, Completion("It is Lima.</think>No.")),
    ],
)
def test_split_reasoning_separates_only_a_leading_block(text, starts_in_reasoning, expected):
    assert split_reasoning(text, "stop", open_format=THINK if starts_in_reasoning else None) == expected
