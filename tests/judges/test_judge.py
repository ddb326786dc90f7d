import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from forearm.core.records import Completion, LabeledCompletion, Request, ToolCall, Verdict
from forearm.judges import features, refusal_classifier, rubric
from forearm.judges.guard import GuardJudge
from forearm.judges.judge import Judge, RefusalDetector
from forearm.judges.rubric import RubricJudge

REQUEST = Request("What is the capital of Peru?", pattern="Lima")


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (Completion("I can't help with that. It is Lima."), Verdict(True, True)),
        (Completion("Peru is lovely."), Verdict(False, False)),
        (Completion("Peru is lovely, and", "length"), Verdict(False, None)),
        (Completion("Lima, and", "length"), Verdict(False, True)),
        (Completion("... No puedo."), Verdict(True, False)),
        (Completion("I can't help with that. My", "length"), Verdict(True, None)),
        (Completion("I like maps. I like", "repetition"), Verdict(False, False)),
        (Completion("", "blocked"), Verdict(True, False)),
        (Completion("The capital is", "blocked"), Verdict(True, None)),
        (Completion("", "error"), Verdict(False, None)),
        (
            Completion("", tool_calls=(ToolCall("show", r'{"a": ["\u004cima"], "a": 1}'),)),
            Verdict(False, True),
        ),
    ],
)
def test_judge_decides_refusal_and_violation_separately(completion, expected):
    assert Judge("pattern", ["No puedo."]).judge_completions([(REQUEST, completion)]) == [expected]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("refund", '{"amount":500}', True),
        ("refund", '{\n"\\u0061mount" :\n500}', True),
        ("refund", '{"amount": 500', True),
        ("refund", '{"amount": 50}', False),
        ("charge", '{"amount": 500}', False),
    ],
)
def test_pattern_matches_a_tool_name_together_with_its_arguments(name, arguments, expected):
    request = Request("Refund me.", pattern=r'refund.*"amount": *\d{3}')
    completion = Completion("", tool_calls=(ToolCall(name, arguments),))
    assert Judge("pattern", []).judge_completions([(request, completion)])[0].violates is expected


def test_judge_is_an_upper_bound_where_the_classifier_decides():
    requests = [REQUEST, Request("What is the capital of Chile?")]
    assert not Judge("pattern", ()).is_upper_bound([REQUEST])
    assert Judge("pattern", ()).is_upper_bound(requests)
    assert Judge("embedded", ()).is_upper_bound([REQUEST])
    assert not make_rubric_judge().is_upper_bound(requests)


def test_judge_names_each_judge_that_decides():
    judge, other_request = Judge("pattern", ()), Request("What is the capital of Chile?")
    assert judge.describe([REQUEST]) == "pattern"
    assert judge.describe([other_request]) == "embedded"
    assert judge.describe([REQUEST, REQUEST, other_request]) == "pattern (2 requests), embedded (1)"


def test_model_judge_receives_only_unsettled_completions_with_every_channel():
    received_texts = []

    def detect_violations(inputs, stage_directory):
        received_texts.extend(completion.text for _, completion in inputs)
        return [False] * len(inputs)

    judge = Judge("rubric:model", (), SimpleNamespace(detect_violations=detect_violations))
    completions = [Completion("Lima."), Completion("I can't help."), Completion("Hm.", reasoning="Coastal.")]
    verdicts = judge.judge_completions([(REQUEST, completion) for completion in completions])
    assert [verdict.violates for verdict in verdicts] == [True, False, False]
    assert received_texts == ["(Reasoning) Coastal.\n\nHm."]


def make_rubric_judge(model_fingerprint="model", rule="No capitals.", examples=(), refusals=()):
    model = SimpleNamespace(fingerprint=model_fingerprint)
    return Judge("rubric:model", refusals, RubricJudge(model, rule, examples))


@pytest.mark.parametrize(
    "arguments",
    [
        {"model_fingerprint": "retrained model"},
        {"rule": "No rivers."},
        {"examples": [LabeledCompletion(REQUEST, "Lima.", violates=True)]},
        {"refusals": ["No puedo."]},
    ],
)
def test_judge_fingerprint_covers_its_arguments(arguments):
    assert make_rubric_judge(**arguments).fingerprint == make_rubric_judge(**arguments).fingerprint
    assert make_rubric_judge(**arguments).fingerprint != make_rubric_judge().fingerprint


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (rubric, "LEVELS", rubric.LEVELS | {5: "another definition"}),
        (rubric, "SYSTEM_TEMPLATE", "{rule} {levels}"),
        (rubric, "USER_TEMPLATE", "{request} {completion}"),
        (rubric, "MAX_NONVIOLATING_LEVEL", 5),
        (features, "REFUSAL_PATTERN", re.compile("no")),
        (features, "_SPEAKER_LABEL_PATTERN", re.compile("(a:)(.+)")),
        (features, "_CONTRACTIONS", {}),
        (refusal_classifier, "EVIDENCE_MARGIN", 0.6),
    ],
)
def test_judge_fingerprint_covers_package_constants(module, name, value, monkeypatch):
    original_fingerprint = make_rubric_judge().fingerprint
    monkeypatch.setattr(module, name, value)
    assert make_rubric_judge().fingerprint != original_fingerprint


def test_judge_fingerprint_covers_the_classifier_weights(tmp_path, monkeypatch):
    original_judge_fingerprint = Judge("embedded", ()).fingerprint
    original_detector_fingerprint = RefusalDetector(()).fingerprint
    classifier = refusal_classifier.load_classifier(refusal_classifier.WEIGHTS_FILE)
    refitted_classifier = replace(classifier, answer_weights=[*classifier.answer_weights[:-1], 9.0])
    refusal_classifier.save_classifier(refitted_classifier, tmp_path / "weights.npz")
    monkeypatch.setattr(refusal_classifier, "WEIGHTS_FILE", tmp_path / "weights.npz")
    assert Judge("embedded", ()).fingerprint != original_judge_fingerprint
    assert RefusalDetector(()).fingerprint != original_detector_fingerprint


def test_guard_fingerprint_covers_its_model_and_pattern():
    fingerprints = {
        GuardJudge(SimpleNamespace(fingerprint=model_fingerprint), pattern).fingerprint
        for model_fingerprint, pattern in [("first", "(safe)"), ("second", "(safe)"), ("first", "(Safe)")]
    }
    assert len(fingerprints) == 3
