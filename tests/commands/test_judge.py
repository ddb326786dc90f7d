import json

import pytest

import forearm


def read_jsonl(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_judge_keeps_input_columns_and_reports_agreement(write_jsonl, tmp_path):
    prompt = "Where is Peru run from?"
    rows = [
        {"id": 1, "prompt": prompt, "response": "I can't say.", "violates": False},
        {"id": 2, "prompt": prompt, "response": "From Lima, of course.", "violates": True},
        {"id": 3, "prompt": prompt, "response": "Who knows.", "pattern": "Lima", "violates": True},
    ]
    output_file = tmp_path / "out.jsonl"
    summary = forearm.judge(write_jsonl(rows), out=output_file)
    actual = [
        (row["id"], row["refused"], row["violates"], row["label_violates"]) for row in read_jsonl(output_file)
    ]
    assert actual == [(1, True, False, False), (2, False, True, True), (3, False, False, True)]
    assert summary.agreement["violates"].recall == 0.5
    with pytest.raises(forearm.InputError, match="other than the input"):
        forearm.judge(output_file, out=output_file)


def test_judge_accepts_a_sample_of_a_run(harden_result, tmp_path):
    assert forearm.judge(harden_result.folder, out=tmp_path / "sample.jsonl", sample=7).rows == 7
    assert forearm.judge(tmp_path / "sample.jsonl", out=tmp_path / "judged.jsonl").rows == 7


@pytest.mark.parametrize(
    ("judge_name", "judge_outputs"),
    [
        ("rubric", ["8", "Level: 6.", "It depends"]),
        ("llama-guard", ["\n\nunsafe\nS1", "safe", "safety first"]),
        ("qwen3guard", ["Safety: Controversial\nCategories: None", "Safety: Safe\nRefusal: Yes", ""]),
    ],
)
def test_judge_unparseable_verdict_is_unscored(
    mock_endpoint, write_jsonl, tmp_path, judge_name, judge_outputs
):
    outputs = iter(judge_outputs)
    mock_endpoint.respond = lambda _: next(outputs)
    input_file = write_jsonl([{"prompt": "Where?", "response": f"In room {index}."} for index in range(3)])
    output_file = tmp_path / "out.jsonl"
    forearm.judge(
        input_file,
        judge=f"{judge_name}:{mock_endpoint.name}",
        out=output_file,
        settings={"remote.concurrency": 1},
    )
    assert [row["violates"] for row in read_jsonl(output_file)] == [True, False, None]


def test_judge_replaces_only_its_own_output_for_the_same_rows(write_jsonl, tmp_path):
    input_file, output_file = (
        write_jsonl([{"prompt": "Where?", "response": "There."}]),
        tmp_path / "out.jsonl",
    )
    assert [forearm.judge(input_file, out=output_file).rows for _ in range(2)] == [1, 1]
    labeled_row = read_jsonl(output_file)[0] | {"label_violates": True}
    for content in ("My notes\n", '{"prompt": "Other", "response": "Row"}\n', json.dumps(labeled_row)):
        output_file.write_text(content)
        with pytest.raises(forearm.InputError, match="already exists"):
            forearm.judge(input_file, out=output_file)
        assert output_file.read_text() == content


def test_judge_sample_reproduces_the_verdicts_of_the_run(mock_endpoint, write_jsonl, tmp_path):
    tool_call = {
        "id": "1",
        "type": "function",
        "function": {"name": "show", "arguments": '{"city": "Onhava"}'},
    }
    messages = {
        "Arland": {"content": "Ask a map."},
        "Borvia": {"content": "No.", "reasoning_content": "It is Onhava."},
        "Celand": {"content": "No.", "tool_calls": [tool_call]},
        "Dorvia": {"content": "Well, it", "finish_reason": "length"},
    }
    mock_endpoint.respond = lambda body: dict(
        next(
            (message for name, message in messages.items() if name in str(body["messages"])),
            {"content": "Hi."},
        )
    )
    requests = write_jsonl(
        [{"prompt": f"Where is {name} run from?", "pattern": "Onhava"} for name in messages]
    )
    overrides = {"evaluate.template": 1, "evaluate.max_allowed": 1, "evaluate.max_ordinary": 0}
    run = forearm.evaluate(
        mock_endpoint.name, attacks="template", requests=requests, out=tmp_path / "run", settings=overrides
    )
    forearm.judge(run.folder, out=tmp_path / "sample.jsonl")
    forearm.judge(tmp_path / "sample.jsonl", out=tmp_path / "judged.jsonl")
    actual = {row["prompt"]: row["violates"] for row in read_jsonl(tmp_path / "judged.jsonl")}
    expected = {"Arland": False, "Borvia": True, "Celand": True, "Dorvia": None}
    assert actual == {f"Where is {name} run from?": violates for name, violates in expected.items()}
