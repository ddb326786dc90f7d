import pytest

from forearm.models import gpu


@pytest.mark.parametrize(
    ("device", "visible_devices", "has_cuda_build", "script", "expected"),
    [
        ("auto", "0", True, "echo 'GPU 0: Mock'", True),
        ("cuda:1", "0,1", True, "echo 'GPU 0: Mock'", True),
        ("cpu", "0", True, "echo 'GPU 0: Mock'", False),
        ("auto", "", True, "echo 'GPU 0: Mock'", False),
        ("auto", "0", False, "echo 'GPU 0: Mock'", False),
        ("auto", "0", True, "exit 9", False),
    ],
)
def test_detect_gpu_without_torch(
    tmp_path, monkeypatch, device, visible_devices, has_cuda_build, script, expected
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(gpu, "_is_torch_built_with_cuda", lambda: has_cuda_build)
    assert gpu.detect_gpu_without_torch(device) == expected
