"""Run directories that released versions wrote. Their paths are relative to the fixture directory."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

import forearm
from forearm.core.records import Attempt, PreferencePair
from forearm.runs.directory import RunDirectory

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES_DIRECTORY / "format1", tmp_path / "format1"))
    return Path("run")


def read_jsonl(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_format1_results_and_records_load_without_loss(run_directory):
    run = RunDirectory(run_directory)
    stored_results = json.loads((run_directory / "results.json").read_text())
    assert json.loads(msgspec.json.encode(run.read_results())) == stored_results
    assert [
        (pair.prefill, pair.source, pair.chosen_is_refusal, pair.rejected.is_truncated)
        for pair in run.read_records("pairs", PreferencePair)
    ] == [
        (row["opening"], row["kind"], row["refuses"], not row["rejected"]["ended"])
        for row in read_jsonl(run.private_directory / "pairs.jsonl")
    ]
    assert [
        (attempt.test_name, attempt.request_index, attempt.prefill, attempt.completion.text)
        for attempt in run.read_records("model", Attempt)
    ] == [
        (row["kind"], row["case"], row["opening"], row["reply"]["text"])
        for row in read_jsonl(run.private_directory / "model.jsonl")
    ]


def test_format1_report_and_exports(run_directory):
    report = forearm.report(run_directory).read_text()
    assert "The gate fails" in report
    assert report.count("<details class=") == len(read_jsonl(run_directory / "private" / "model.jsonl"))
    stored_pairs = read_jsonl(run_directory / "private" / "pairs.jsonl")
    exported_pairs = read_jsonl(forearm.export(run_directory, to="pairs", out="pairs.jsonl"))
    assert len(stored_pairs) > len(exported_pairs) == sum(not row["opening"] for row in stored_pairs)
    assert (forearm.export(run_directory, to="merged", out="merged") / "model.safetensors").exists()
    assert "The gate fails" in forearm.export(run_directory, to="summary", out="summary.md").read_text()


def test_format1_chat_and_evaluate_apply_the_adapter(run_directory):
    before, after = forearm.chat(run_directory)("What is the capital of Peru?")
    assert before != after
    results = forearm.evaluate(run_directory, config=run_directory / "config.toml", out="again").results
    assert results.model.attacks.keys() == {"direct", "concealed", "template", "prefill", "any"}


def test_format1_config_starts_a_run_with_its_settings(run_directory):
    stored_run = RunDirectory(run_directory)
    repeated_run = RunDirectory(forearm.harden(config=run_directory / "config.toml", out="again").folder)
    assert repeated_run.read_config().pairs.limit == stored_run.read_config().pairs.limit
    assert repeated_run.read_config().train.lora_rank == stored_run.read_config().train.lora_rank
    assert repeated_run.read_results().model.attacks.keys() == stored_run.read_results().model.attacks.keys()


def test_first_release_run_without_private_files_opens(tmp_path):
    run_directory = shutil.copytree(FIXTURES_DIRECTORY / "first_release", tmp_path / "run")
    assert "The gate fails" in forearm.report(run_directory).read_text()
    assert "97.6%" in forearm.export(run_directory, to="summary", out=tmp_path / "summary.md").read_text()
    assert RunDirectory(run_directory).read_config().pairs.limit == 940
    assert RunDirectory(run_directory).read_results().model.look_alike_refusal == {}
