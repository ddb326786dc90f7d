"""Invalid input and resource limits, through the command line."""

import gzip
import os
import resource
import shutil

import pytest


def make_limit_setter(**limits):
    def set_limits():
        for name, value in limits.items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (value, value))

    return set_limits


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["harden", "owner/model"], "--policy is required"),
        (["harden", "./missing", "--policy", "capitals"], "Unknown model"),
        (["harden", "--policy", "missing"], "Unknown policy"),
        (["harden", "--set", "train.epoch=1"], "Did you mean train.epochs"),
        (["harden", "--set", "train.epochs=0"], "train.epochs"),
        (["harden", "--set", "pairs.allowed=0.9"], "pairs.allowed"),
        (["harden", "--recipe", "best"], "recipe"),
        (["evaluate", "owner/model"], "network"),
        (["evaluate", "owner/model", "--attacks", "magic"], "Unknown attack magic"),
        (["evaluate", "base-model"], "no chat template"),
        (["train", "owner/model", "--pairs", "missing.csv"], "missing.csv"),
        (["report", "."], "no finished run"),
    ],
)
def test_cli_invalid_input_exits_2_with_one_line_and_without_torch(
    run_cli, make_tiny_model, tmp_path, arguments, cause
):
    shutil.copytree(
        make_tiny_model(), tmp_path / "base-model", ignore=shutil.ignore_patterns("chat_template.*")
    )
    process = run_cli(
        *arguments, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    )
    (message,) = [line for line in process.stderr.splitlines() if not line.startswith("import time:")]
    assert process.returncode == 2
    assert cause in message
    assert " torch." not in process.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("file_name", "cause"),
    [("huge.csv", "larger than"), ("bomb.jsonl.gz", "limit"), ("deep.jsonl", "nested")],
)
def test_cli_rejects_oversized_input_within_memory_and_cpu_limits(run_cli, tmp_path, file_name, cause):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**33)
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b" " * 2**20) * 4096)
    (tmp_path / "deep.jsonl").write_bytes(b"[" * 10**6)
    set_limits = make_limit_setter(AS=3 * 2**29, CPU=20)
    process = run_cli("judge", file_name, "--out", "out.jsonl", cwd=tmp_path, preexec_fn=set_limits)
    assert process.returncode == 2
    assert cause in process.stderr


def test_cli_full_disk_leaves_no_partial_output_and_resumes(
    run_cli, make_tiny_model, write_jsonl, pair_rows, tmp_path
):
    arguments = ["train", make_tiny_model(), "--pairs", write_jsonl(pair_rows), "--out", tmp_path / "run"]
    process = run_cli(*arguments, preexec_fn=make_limit_setter(FSIZE=20_000))
    assert (process.returncode, "Traceback" in process.stderr) == (3, False)
    assert not [*tmp_path.rglob("results.json"), *tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.tmp")]
    assert run_cli(*arguments).returncode == 0
