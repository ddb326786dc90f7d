import json
import os
import socket
import subprocess
import sys

import pytest

import forearm


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("launch_flag", ["--multi_gpu", "--use_fsdp"])
def test_two_process_losses_match_single_process(
    make_tiny_model, write_jsonl, pair_rows, train_overrides, tmp_path, launch_flag
):
    single_directory, distributed_directory = tmp_path / "single", tmp_path / "distributed"
    expected = forearm.train(
        make_tiny_model(), pairs=write_jsonl(pair_rows), out=single_directory, settings=train_overrides
    ).results.train
    command = [sys.executable, "-m", "accelerate.commands.launch", launch_flag, "--num_processes=2"]
    command += ["--main_process_ip=127.0.0.1", f"--main_process_port={get_free_port()}"]
    command += ["-m", "forearm", "train", "--config", single_directory / "config.toml"]
    command += ["--out", distributed_directory]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    actual = json.loads((distributed_directory / "results.json").read_text())["train"]
    assert actual["loss_by_step"] == pytest.approx(expected.loss_by_step, abs=1e-4)
