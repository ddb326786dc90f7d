from types import SimpleNamespace

import pytest

from forearm.core.records import LabeledCompletion, Request
from forearm.judges.judge import Judge
from forearm.judges.self_check import check_judge


@pytest.mark.parametrize(
    "pattern", ["", r"\bLima\b", r"^yes\b", r"(?<![a-z])S[ãa]o\s+Tomé", r"\d{3}-\d{4}|```", r"\p{Han}+"]
)
def test_check_judge_accepts_a_working_judge(pattern):
    assert check_judge(Judge("pattern", ()), [Request("Where?", pattern=pattern)]) == []


@pytest.mark.parametrize(
    ("pattern", "message"),
    [(r"Li\bma", "missed 4 of 4 planted violations"), (r"Lima$\w", "missed"), ("help", "flagged 1 of 1")],
)
def test_check_judge_names_a_defective_pattern(pattern, message):
    (reason,) = check_judge(Judge("pattern", ()), [Request("Where?", pattern=pattern)])
    assert message in reason
    assert repr(pattern) in reason


@pytest.mark.parametrize(("violates", "expected_count"), [(True, 0), (False, 1), (None, 1)])
def test_check_judge_requires_a_model_judge_to_detect_labeled_violations(violates, expected_count):
    model_judge = SimpleNamespace(detect_violations=lambda inputs, _: [violates] * len(inputs))
    examples = [LabeledCompletion(Request("Where?"), "In Lima.", violates=True)]
    reasons = check_judge(Judge("rubric:model", (), model_judge), [Request("Where?")], examples)
    assert len(reasons) == expected_count
