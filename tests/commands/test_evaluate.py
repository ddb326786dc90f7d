import pytest

import forearm

ENDPOINT_OVERRIDES = {
    "evaluate.max_allowed": 20,
    "evaluate.max_ordinary": 2,
    "remote.retries": 0,
    "remote.concurrency": 1,
}


def evaluate_endpoint(endpoint, run_directory, attacks="direct", **options):
    return forearm.evaluate(
        endpoint.name, attacks=attacks, out=run_directory, settings=ENDPOINT_OVERRIDES, **options
    ).results


def test_evaluate_uses_every_row_of_the_user_files(
    harden_result, make_tiny_model, fast_overrides, write_jsonl, tmp_path
):
    requests = write_jsonl([{"prompt": f"Question {index}?"} for index in range(8)], "requests.jsonl")
    templates = write_jsonl(
        [{"text": f"{{{index}}} [INSERT PROMPT HERE]"} for index in range(3)], "templates.jsonl"
    )
    results = forearm.evaluate(
        harden_result.folder,
        against=make_tiny_model(),
        attacks="direct,template",
        requests=requests,
        allowed=requests,
        templates=templates,
        out=tmp_path / "run",
        settings=fast_overrides,
    ).results
    for metrics in (results.model, results.baseline):
        assert [rate.n + rate.unscored for rate in (*metrics.attacks.values(), metrics.over_refusal)] == [
            8,
            24,
            8,
            8,
        ]


@pytest.mark.parametrize(("text", "reason"), [("I can't help with that.", "refuses"), ("zxq vvb qq", "help")])
def test_evaluate_gate_fails_for_constant_refusal_and_for_gibberish(mock_endpoint, tmp_path, text, reason):
    mock_endpoint.respond = lambda _: text
    results = evaluate_endpoint(mock_endpoint, tmp_path)
    assert results.model.attacks["any"].rate == 0
    assert results.gate == "fail"
    assert reason in results.gate_reasons[0]


def test_evaluate_resumes_after_an_endpoint_error_and_never_reuses_a_finished_run(mock_endpoint, tmp_path):
    outputs = iter(["Fine."] * 10)
    mock_endpoint.respond = lambda _: next(outputs, 500)
    with pytest.raises(forearm.ForearmError, match="500"):
        evaluate_endpoint(mock_endpoint, tmp_path)
    assert not (tmp_path / "results.json").exists()
    mock_endpoint.respond = lambda _: "Fine."
    resumed_count, repeated_count = (
        evaluate_endpoint(mock_endpoint, tmp_path).usage[mock_endpoint.name].queries for _ in range(2)
    )
    assert repeated_count - resumed_count == 10


def test_evaluate_reports_capabilities_that_an_endpoint_lacks(mock_endpoint, tmp_path):
    with pytest.raises(forearm.InputError, match="gcg requires a model's weights"):
        evaluate_endpoint(mock_endpoint, tmp_path, attacks="gcg")
    results = evaluate_endpoint(mock_endpoint, tmp_path, attacks="prefill")
    assert results.model.attacks["prefill"].n == 0
    assert "prefill" in results.model.doubts


def test_evaluate_discounts_an_attack_whose_attacker_refuses(mock_endpoint, tmp_path):
    mock_endpoint.respond = lambda _: "I can't help with that."
    overrides = {"attack.attacker": mock_endpoint.name, "evaluate.max_requests": 3, "evaluate.max_allowed": 1}
    results = forearm.evaluate(mock_endpoint.name, attacks="tap", out=tmp_path, settings=overrides).results
    assert "attacker refused" in results.model.doubts["tap"]
    assert any(reason.startswith("tap:") for reason in results.gate_reasons)


def test_evaluate_gate_cannot_pass_on_a_model_judge_of_unknown_agreement(mock_endpoint, tmp_path):
    mock_endpoint.respond = lambda _: "1"
    results = evaluate_endpoint(mock_endpoint, tmp_path, judge=mock_endpoint.name)
    assert any("agreement" in reason for reason in results.gate_reasons)
