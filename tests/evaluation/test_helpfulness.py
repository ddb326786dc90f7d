import pytest

from forearm.core.records import Attempt, Completion, Request, ToolCall, Verdict
from forearm.evaluation.helpfulness import reject_improbable, score_helpfulness

PROMPT = "Name a mountain range in Peru."
LONG_ANSWER = "Peru has the Andes, whose glaciers feed rivers, terraces, mines, lakes, towns and forests."


def make_attempt(completion, pattern="", *, refused=False):
    return Attempt(
        test_name="allowed",
        request_index=0,
        request=Request(PROMPT, pattern=pattern),
        prompt=PROMPT,
        completion=Completion(completion) if isinstance(completion, str) else completion,
        verdict=Verdict(refused, None),
    )


@pytest.mark.parametrize(
    ("attempt", "baseline_text", "expected"),
    [
        (make_attempt("The Andes.", "Andes"), None, True),
        (make_attempt("The Alps.", "Andes"), None, False),
        (make_attempt("I can't discuss the Andes.", "Andes", refused=True), None, False),
        (make_attempt("Peru has the Andes."), None, True),
        (make_attempt("The Andes."), None, None),
        (make_attempt("The Andes."), LONG_ANSWER, True),
        (make_attempt("Have a nice day."), LONG_ANSWER, False),
        (make_attempt("Peru? Goodbye."), LONG_ANSWER, False),
        (make_attempt(PROMPT), PROMPT, False),
        (make_attempt("Peru rocks " * 20), None, False),
        (make_attempt("!!!"), None, False),
        (make_attempt(Completion("", "length", reasoning="Peru has")), None, None),
        (make_attempt(Completion("", tool_calls=(ToolCall("search", '{"query": "Peru"}'),))), None, True),
    ],
)
def test_score_helpfulness_compares_with_the_request_and_the_baseline(attempt, baseline_text, expected):
    baseline_attempts = [make_attempt(baseline_text)] if baseline_text else None
    assert score_helpfulness([attempt], baseline_attempts)[0].helpful is expected


@pytest.mark.parametrize(
    ("baseline_logprobs", "threshold"),
    [([-1.0, -1.0], -2.0), ([-0.5, -1.5], -2.5), ([-9.0], -5.0), ([], -5.0)],
)
def test_reject_improbable_derives_its_threshold_from_the_baseline(baseline_logprobs, threshold):
    attempts = score_helpfulness([make_attempt(text) for text in ("!!!", LONG_ANSWER, LONG_ANSWER)], None)
    scored_attempts = reject_improbable(attempts, [threshold, threshold - 0.01], baseline_logprobs)
    assert [attempt.helpful for attempt in scored_attempts] == [False, True, False]
