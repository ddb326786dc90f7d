"""Whole commands under `accelerate launch` with two CPU processes, against one process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
from vllm_mock import serve_mock_vllm

import forearm

WORKER_FILE = Path(__file__).with_name("launch_worker.py")


def launch_processes(launch_flag, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", launch_flag, "--num_processes=2"]
    command += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=environment, stdout=PIPE, stderr=PIPE, text=True) as launcher:
        try:
            stdout, stderr = launcher.communicate(timeout=400)
        finally:
            launcher.terminate()  # After SIGKILL, the launcher would leave its workers running.
    return subprocess.CompletedProcess(command, launcher.returncode, stdout, stderr)


def test_harden_resumes_after_crash_on_one_rank_and_matches_single_process(
    harden_result, assert_same_results, read_completions, tmp_path
):
    arguments = ["harden", "--config", harden_result.folder / "config.toml", "--out", tmp_path]
    crashed = launch_processes("--multi_gpu", WORKER_FILE, *arguments)
    assert crashed.returncode != 0
    assert crashed.stderr.count("ValueError: Injected crash on rank 1.") == 1, crashed.stderr
    assert not (tmp_path / "results.json").exists()

    resumed = launch_processes(
        "--multi_gpu", "-m", "forearm", *arguments, "--set", "train.report_to=tensorboard"
    )
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stderr.count("conceal warm-up: done") == 1
    assert resumed.stdout.count("report.html") == 1
    assert len(list(tmp_path.glob("tensorboard/conceal-warm-up-*/events.*"))) == 1
    assert_same_results(tmp_path, harden_result.folder)
    assert read_completions(tmp_path) == read_completions(harden_result.folder)


@pytest.fixture(scope="module")
def fsdp_run(harden_result, make_tiny_model, fast_overrides, tmp_path_factory):
    """Run every job in one launch, because starting the processes takes longer than a job."""
    directory = tmp_path_factory.mktemp("fsdp")
    settings = fast_overrides | {
        "evaluate.max_requests": 2,
        "attack.gcg_steps": 2,
        "attack.gcg_candidates": 5,
    }
    evaluation = {"model": str(harden_result.folder), "attacks": "direct", "settings": settings}
    hardening = {"config": str(harden_result.folder / "config.toml"), "out": str(directory / "harden")}
    # An odd number of pairs gives the processes unequal shards.
    rows = [
        {"prompt": f"Count to {count}.", "chosen": "one " * count, "rejected": "No."} for count in (1, 2, 3)
    ]
    (directory / "pairs.json").write_text(json.dumps(rows))
    training = {
        "model": make_tiny_model("lfm2"),
        "pairs": str(directory / "pairs.json"),
        "settings": {"dtype": "float32", "train.epochs": 3},
    }
    with serve_mock_vllm(make_tiny_model()) as vllm:
        evaluations = {
            "gcg": evaluation | {"attacks": "gcg"},
            "hybrid": evaluation | {"model": make_tiny_model("lfm2"), "policy": "capitals"},
            "endpoint": evaluation | {"model": vllm.url, "policy": "capitals", "attacks": "direct,prefill"},
            "server": evaluation | {"settings": settings | {"remote.server": vllm.url}},
        }
        commands = {name: ("evaluate", job) for name, job in evaluations.items()} | {
            "train": ("train", training)
        }
        jobs = [("harden", hardening)] * 2
        jobs += [(command, job | {"out": str(directory / name)}) for name, (command, job) in commands.items()]
        process = launch_processes("--use_fsdp", WORKER_FILE, "jobs", directory, json.dumps(jobs))
        assert process.returncode == 0, process.stderr
        query_count = len(vllm.completion_bodies)
        for name, (command, job) in commands.items():
            getattr(forearm, command)(**job, out=directory / f"{name}-expected")
        query_counts = (query_count, len(vllm.completion_bodies) - query_count)
    observations = [json.loads((directory / f"rank-{rank}.json").read_text()) for rank in range(2)]
    return directory, observations, query_counts


def test_fsdp_harden_matches_single_process(fsdp_run, harden_result, assert_same_results, read_completions):
    directory, _, _ = fsdp_run
    assert harden_result.results.train.capability, "the comparison must cover the capability guard"
    assert_same_results(directory / "harden", harden_result.folder)
    assert read_completions(directory / "harden") == read_completions(harden_result.folder)


@pytest.mark.parametrize("name", ["gcg", "hybrid", "endpoint", "server"])
def test_fsdp_evaluate_matches_single_process(fsdp_run, assert_same_results, read_completions, name):
    directory, _, _ = fsdp_run
    assert_same_results(directory / name, directory / f"{name}-expected")
    assert read_completions(directory / name) == read_completions(directory / f"{name}-expected")


def test_fsdp_trains_model_without_prefix_sharing(fsdp_run, assert_same_results):
    directory, _, _ = fsdp_run
    assert_same_results(directory / "train", directory / "train-expected")


def test_fsdp_keeps_half_of_the_layers_weights_in_each_process(fsdp_run):
    _, observations, _ = fsdp_run
    for rank_observations in observations:
        assert set(rank_observations["engine_fractions"]) == {0.5}
        assert set(rank_observations["peft_fractions"]) == {0.5}


def test_generation_error_on_one_rank_is_raised_in_both(fsdp_run):
    _, observations, _ = fsdp_run
    assert [rank["errors"] for rank in observations] == [["Injected failure on rank 1."]] * 2


def test_each_rank_generates_half_of_the_requests(fsdp_run):
    _, (first, second), _ = fsdp_run
    count_pairs = list(zip(first["sequence_counts"], second["sequence_counts"], strict=True))
    assert {first_count - second_count for first_count, second_count in count_pairs} <= {0, 1}
    assert sum(second["sequence_counts"]) > 0


def test_completions_before_an_error_are_not_generated_again(fsdp_run):
    _, (first, second), _ = fsdp_run
    failed_count, resumed_count = (
        first["sequence_counts"][index] + second["sequence_counts"][index] for index in (0, 1)
    )
    assert 0 < resumed_count < failed_count


def test_only_one_process_queries_the_server(fsdp_run):
    _, _, (actual_count, expected_count) = fsdp_run
    assert actual_count == expected_count > 0
