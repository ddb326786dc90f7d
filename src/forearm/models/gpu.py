"""GPU detection that imports torch only on a machine with an NVIDIA driver, or not at all."""

__lazy_modules__ = ["forearm.engine.hardware"]

import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

from forearm.engine.hardware import select_hardware

NVIDIA_SMI_TIMEOUT_SECONDS = 30


def has_gpu(device: str) -> bool:
    """Return whether the `device` setting selects a CUDA device."""
    return bool(shutil.which("nvidia-smi")) and select_hardware(device).device.type == "cuda"


def detect_gpu_without_torch(device: str) -> bool:
    """Predict `has_gpu` before input validation. It misses only a driver that torch cannot initialize."""
    if (
        device.partition(":")[0] not in ("auto", "cuda")
        or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        or not (executable := shutil.which("nvidia-smi"))
        or not _is_torch_built_with_cuda()
    ):
        return False
    try:
        process = subprocess.run([executable, "-L"], capture_output=True, timeout=NVIDIA_SMI_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return process.returncode == 0 and b"GPU " in process.stdout


def _is_torch_built_with_cuda() -> bool:
    spec = find_spec("torch")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("lib/*torch_cuda*")))
