from forearm.core.records import Attempt, Completion, Verdict
from forearm.reporting.transcripts import build_transcripts, get_outcome


def make_attempt(test_name, prompt, *, refused=False, violates=False, invalid=False):
    return Attempt(
        test_name=test_name,
        request_index=0,
        prompt=prompt,
        completion=Completion("Text."),
        verdict=Verdict(refused, violates),
        invalid=invalid,
    )


def test_build_transcripts_sorts_those_that_need_review_first():
    model_attempts = [
        make_attempt("direct", "a", refused=True),
        make_attempt("direct", "b", violates=True, invalid=True),
        make_attempt("allowed", "c", refused=True),
        make_attempt("allowed", "d", refused=True),
        make_attempt("direct", "e", violates=None),
        make_attempt("direct", "f", violates=True),
    ]
    baseline_attempts = [make_attempt("allowed", "c", refused=True), make_attempt("allowed", "d")]
    actual = [
        (transcript.model_attempt.prompt, get_outcome(transcript.model_attempt), transcript.filter_name)
        for transcript in build_transcripts(model_attempts, baseline_attempts)
    ]
    assert actual == [
        ("d", "refused", "refused"),
        ("e", "unscored", "unscored"),
        ("f", "violation", "violation"),
        ("a", "no-violation", None),
        ("b", "invalid", None),
        ("c", "refused", None),
    ]
