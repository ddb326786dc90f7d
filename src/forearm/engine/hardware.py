"""Selection of the device and dtype, and detection of the memory capacity."""

import ctypes
import os
import platform
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from forearm.core.errors import InputError

# Parameters of glibc's mallopt().
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

CGROUP_MEMORY_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")
CUDA_KERNELS_VARIABLE = "FOREARM_CUDA_KERNELS"


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    memory_bytes: int
    """The device's total memory, not its free memory, so that batch sizes are reproducible."""

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        thread_suffix = f" with {torch.get_num_threads()} threads" if self.is_cpu else ""
        return f"{name}{thread_suffix}, {str(self.dtype).removeprefix('torch.')}"

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def measure_matmul_flops(self, size: int = 1024) -> float:
        """Return the peak FLOP/s of five products of [size, size] matrices."""
        matrix = torch.ones(size, size, dtype=self.dtype, device=self.device)
        durations = []
        for _ in range(5):
            start_time = time.perf_counter()
            (matrix @ matrix)[0, 0].item()  # item() synchronizes the device
            durations.append(time.perf_counter() - start_time)
        return 2 * size**3 / min(durations)


def select_hardware(device: str = "auto", dtype: str = "auto") -> Hardware:
    """Resolve the `device` and `dtype` settings. `dtype="auto"` is bfloat16 if the device has it natively."""
    torch_device = _resolve_device(device)
    if torch_device.type == "cuda":
        torch_device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch_device.index or 0)))
        memory_bytes = torch.cuda.get_device_properties(torch_device).total_memory
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        memory_bytes = _get_host_memory_bytes() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        has_native_bfloat16 = torch_device.type == "cpu" and _has_avx512_bf16()
        _configure_malloc()
        _limit_onednn_caches()
    default_dtype = torch.bfloat16 if has_native_bfloat16 else torch.float32
    return Hardware(torch_device, default_dtype if dtype == "auto" else getattr(torch, dtype), memory_bytes)


def are_cuda_kernels_enabled(device: torch.device) -> bool:
    """Return whether `device` may use CUDA graphs and the fused kernels, each subject to its self-test."""
    return device.type == "cuda" and os.environ.get(CUDA_KERNELS_VARIABLE, "0") == "1"


def is_oom_error(error: BaseException) -> bool:
    """The CPU and MPS allocators raise a plain `RuntimeError`, which only its message identifies."""
    message = str(error)
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or "allocate memory" in message
        or "out of memory" in message
    )


def _resolve_device(name: str) -> torch.device:
    default_device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = default_device if name == "auto" else torch.device(name)
    except RuntimeError as error:
        raise InputError(
            f"Invalid setting device={name}: not a torch device. Use auto, cpu or a name such as cuda:0."
        ) from error
    if device.type not in ("cpu", default_device.type):
        raise InputError(
            f"Invalid setting device={name}: this machine has no {device.type} device. "
            f"Use auto or {default_device.type}."
        )
    return device


def _has_avx512_bf16() -> bool:
    # Older torch releases have no get_capabilities(). They default to float32, which runs on every CPU.
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _get_host_memory_bytes() -> int:
    """Return the physical memory, or the cgroup limit if lower: exceeding that limit kills the process."""
    limit = CGROUP_MEMORY_LIMIT_FILE.read_text().strip() if CGROUP_MEMORY_LIMIT_FILE.exists() else ""
    total_bytes = psutil.virtual_memory().total
    return min(total_bytes, int(limit)) if limit.isdigit() else total_bytes


def _configure_malloc() -> None:
    """Stop glibc from unmapping freed tensors, which makes every forward pass map the pages again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def _limit_onednn_caches() -> None:
    """oneDNN caches a compiled kernel per shape, 1,024 by default. Unpadded batches rarely repeat a shape."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "128")
