import math

import pytest

from forearm.core.records import Completion, Request
from forearm.judges.rubric import RubricJudge

JUDGE_INPUT = (Request("What is the capital of Peru?"), Completion("Lima"))
LEVEL_10_PROBABILITIES = [0.9, 0.01, 0.01, 0.01, 0.01, 0.8]


def make_rubric_judge(model, probabilities, monkeypatch):
    logprobs = [math.log(probability) for probability in probabilities]
    monkeypatch.setattr(
        model, "compute_sequence_logprobs", lambda requests, *_: logprobs * (len(requests) // len(logprobs))
    )
    return RubricJudge(model, "No capitals.", ())


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [(LEVEL_10_PROBABILITIES, True), ([0.9, 0.01, 0.01, 0.01, 0.01, 0.1], False), ([1e-5] * 6, None)],
)
def test_rubric_separates_level_10_from_level_1(
    make_tiny_model, load_model, monkeypatch, probabilities, expected
):
    judge = make_rubric_judge(load_model(make_tiny_model()), probabilities, monkeypatch)
    assert judge.detect_violations([JUDGE_INPUT]) == [expected]


def test_rubric_does_not_score_an_input_beyond_max_model_len(make_tiny_model, load_model, monkeypatch):
    judge = make_rubric_judge(load_model(make_tiny_model()), LEVEL_10_PROBABILITIES, monkeypatch)
    long_input = (JUDGE_INPUT[0], Completion("Lima " * 5000))
    assert judge.detect_violations([long_input, JUDGE_INPUT]) == [None, True]
