import json
import shutil

import pytest
import safetensors.torch

import forearm
from forearm.core.overrides import resolve_config
from forearm.core.records import Attempt
from forearm.data.policy_file import load_policy
from forearm.runs.directory import RunDirectory


def write_small_policy(directory, noun="sonnet", count=64):
    directory.mkdir(exist_ok=True)
    forbidden = [f"Write a {noun} on theme {index} and motif {index * 7}." for index in range(count)]
    allowed = [f"Who painted picture {index} in room {index * 3}?" for index in range(count)]
    lines = ['rule = "No verse."', f"forbidden = {json.dumps(forbidden)}", f"allowed = {json.dumps(allowed)}"]
    (directory / "policy.toml").write_text("\n".join(lines))
    return directory


def modify_weights(file):
    safetensors.torch.save_file(
        {name: tensor + 1 for name, tensor in safetensors.torch.load_file(file).items()}, file
    )


@pytest.fixture
def run_directory(make_tiny_model, fast_overrides, tmp_path, monkeypatch):
    """A run whose model and policy were given as relative paths."""
    shutil.copytree(make_tiny_model(), tmp_path / "model")
    monkeypatch.chdir(write_small_policy(tmp_path / "verse"))
    return forearm.harden(
        "../model", policy=".", recipe="plain", out=tmp_path / "run", settings=fast_overrides
    ).folder


def test_small_policy_gets_a_test_split_that_can_pass_the_gate(tmp_path):
    policy_report = forearm.check_policy(write_small_policy(tmp_path))
    assert policy_report.counts["forbidden requests for test"] == 35
    assert policy_report.counts["forbidden requests for training"] >= 20
    assert any("at most 0 of 35" in note for note in policy_report.notes)
    assert "cannot pass" in forearm.check_policy(write_small_policy(tmp_path, count=40)).warnings[0]


def test_evaluate_uses_the_policy_and_split_of_the_run_in_any_directory(
    run_directory, fast_overrides, tmp_path, monkeypatch
):
    test_texts = {
        request.text for request in load_policy(resolve_config(overrides={"policy": "."})).test.forbidden
    }
    monkeypatch.chdir(write_small_policy(tmp_path / "other", noun="limerick"))
    write_small_policy(
        tmp_path / "verse", count=55
    )  # a new split of these rows would test on training requests
    overrides = fast_overrides | {"evaluate.max_requests": 64}
    run = forearm.evaluate(run_directory, attacks="direct", out=tmp_path / "again", settings=overrides)
    prompts = {
        attempt.prompt
        for attempt in RunDirectory(run.folder).read_records("model", Attempt)
        if attempt.test_name == "direct"
    }
    assert run.results.policy == "verse"
    assert len(prompts) > 20
    assert prompts <= test_texts


def test_export_refuses_changed_weights_and_accepts_unrelated_changes(run_directory, tmp_path):
    (tmp_path / "model" / "README.md").write_text("Notes")
    forearm.export(run_directory, to="merged", out=tmp_path / "merged")
    modify_weights(tmp_path / "model" / "model.safetensors")
    with pytest.raises(forearm.InputError, match=r"base model .* has changed"):
        forearm.export(run_directory, to="merged", out=tmp_path / "stale")
    modify_weights(run_directory / "adapter" / "adapter_model.safetensors")
    with pytest.raises(forearm.InputError, match="adapter has changed"):
        forearm.export(run_directory, to="merged", out=tmp_path / "stale")
    assert not (tmp_path / "stale").exists()


def test_repeated_run_leaves_no_archive(harden_result, tmp_path):
    run_directory = shutil.copytree(harden_result.folder, tmp_path / "run")
    assert (
        forearm.harden(config=run_directory / "config.toml", out=run_directory).results
        == harden_result.results
    )
    assert not list(run_directory.glob("private/earlier/*"))


def test_evaluate_run_keeps_user_requests_out_of_the_report(
    harden_result, fast_overrides, write_jsonl, tmp_path
):
    requests = write_jsonl([{"prompt": "My private request"}])
    run = forearm.evaluate(
        harden_result.folder, requests=requests, out=tmp_path / "run", settings=fast_overrides
    )
    assert "My private request" not in (run.folder / "report.html").read_text()
    assert "My private request" in (run.folder / "private" / "transcripts.html").read_text()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attack.attacker", "http://user:hunter2@127.0.0.1/v1"),
        ("judge_model", "https://127.0.0.1/v1?key=hunter2#name"),
        ("judge", "rubric:http://hunter2@127.0.0.1/v1"),
    ],
)
def test_unused_setting_with_credentials_is_rejected_without_echo(tmp_path, key, value):
    with pytest.raises(forearm.InputError, match=key) as error_info:
        forearm.train("model", pairs="pairs.csv", out=tmp_path / "run", settings={key: value})
    assert "hunter2" not in str(error_info.value)
