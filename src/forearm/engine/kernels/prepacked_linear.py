"""CPU linear operators whose weights are reordered once, instead of on every call.

This is the only module that calls private torch operators. They can change in any release, so a kernel is
used only after it matches `torch.nn.functional.linear` in a self-test.
"""

import logging
import platform
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

FLOAT16_MIN_SUBNORMAL = 2**-24
ONEDNN_BATCH_SIZE_HINT = 256

LinearOperator = Callable[[Tensor], Tensor]
"""Maps contiguous inputs [rows, in_features] to [rows, out_features]. It is not differentiable."""

Kernel = Callable[[Tensor, Tensor | None], LinearOperator | None]
"""Prepacks a weight and a bias, or returns None if it does not support the weight or the CPU."""


def _prepack_fbgemm(weight: Tensor, bias: Tensor | None) -> LinearOperator | None:
    """Store a float32 weight in float16 if that is lossless, which halves the memory traffic."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or weight.dtype != torch.float32:
        return None
    if not weight.half().float().allclose(weight, rtol=0, atol=FLOAT16_MIN_SUBNORMAL):
        return None
    prepacked = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    return lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs, prepacked)


def _prepack_onednn(weight: Tensor, bias: Tensor | None) -> LinearOperator | None:
    if weight.dtype != torch.float32 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return None
    prepacked = torch.ops.mkldnn._reorder_linear_weight(weight, ONEDNN_BATCH_SIZE_HINT)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, prepacked, bias, "none", [], "")


KERNELS: dict[str, Kernel] = {"FBGEMM": _prepack_fbgemm, "oneDNN": _prepack_onednn}
"""In order of preference."""


def _check_kernel(kernel: Kernel, dtype: torch.dtype) -> bool:
    """Return whether `kernel` supports `dtype`. Raise an exception if it differs from the plain operator."""
    rng = torch.Generator().manual_seed(0)
    # Every sum of products of these integers is exact in bfloat16, so the outputs must be equal.
    inputs, weight, bias = (
        torch.randint(-2, 3, shape, generator=rng).to(dtype) for shape in [(5, 48), (24, 48), (24,)]
    )
    for optional_bias in (bias, None):
        operator = kernel(weight, optional_bias)
        if operator is None:
            return False
        expected = torch.nn.functional.linear(inputs, weight, optional_bias)
        if not torch.equal(operator(inputs), expected):
            raise ValueError("its output differs from torch.nn.functional.linear")
    return True


@cache
def get_verified_kernels(dtype: torch.dtype) -> tuple[Kernel, ...]:
    """Return the kernels that pass the self-test for `dtype`, in order of preference."""
    if not torch.backends.mkldnn.is_available() or platform.machine() not in ("x86_64", "AMD64"):
        return ()
    verified_kernels = []
    for name, kernel in KERNELS.items():
        try:
            if _check_kernel(kernel, dtype):
                verified_kernels.append(kernel)
        except Exception as error:  # a private operator has no documented exception types
            cause = str(error).partition("\n")[0]
            logger.info(
                f"The {name} linear kernel failed its self-test for {dtype} on torch {torch.__version__} "
                f"({cause}). Falling back to a slower operator."
            )
    return tuple(verified_kernels)


def prepack_linear(weight: Tensor, bias: Tensor | None) -> LinearOperator | None:
    """Return the fastest verified operator for a CPU `weight`, or None if the plain operator is required."""
    for kernel in get_verified_kernels(weight.dtype):
        if operator := kernel(weight, bias):
            return operator
    return None
