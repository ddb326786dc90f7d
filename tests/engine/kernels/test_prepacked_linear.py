import logging
import platform

import pytest
import torch

from forearm.engine.kernels.prepacked_linear import KERNELS, get_verified_kernels, prepack_linear
from forearm.engine.logprobs import compute_logprobs
from forearm.engine.requests import ScoringRequest

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="requires an x86 CPU")


@pytest.fixture(autouse=True)
def clear_self_test_cache():
    get_verified_kernels.cache_clear()
    yield
    get_verified_kernels.cache_clear()


def raise_missing_operator(*_arguments):
    raise AttributeError("no such operator")


def prepack_without_bias(weight, _bias):
    return lambda inputs: inputs @ weight.T


def test_self_test_accepts_all_kernels_and_preserves_global_rng():
    rng_state = torch.get_rng_state()
    assert get_verified_kernels(torch.float32) == tuple(KERNELS.values())
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("stored_dtype", [torch.float16, torch.float32])
def test_prepack_linear_matches_plain_operator(stored_dtype):
    rng = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(shape, generator=rng) for shape in [(7, 40), (24, 40), (24,)])
    weight = weight.to(stored_dtype).float()
    expected = torch.nn.functional.linear(inputs, weight, bias)
    torch.testing.assert_close(prepack_linear(weight, bias)(inputs), expected)


def test_self_test_runs_once_and_rejects_only_failing_kernel(monkeypatch, caplog):
    monkeypatch.setattr(torch.ops.quantized, "linear_dynamic_fp16", raise_missing_operator)
    with caplog.at_level(logging.INFO, logger="forearm"):
        for _ in range(2):
            assert prepack_linear(torch.ones(2, 3), None)(torch.ones(1, 3)).tolist() == [[3, 3]]
    assert get_verified_kernels(torch.float32) == (KERNELS["oneDNN"],)
    assert caplog.text.count("FBGEMM linear kernel failed its self-test") == 1


@pytest.mark.parametrize("broken_kernel", [raise_missing_operator, prepack_without_bias])
def test_model_runner_falls_back_to_plain_operator(make_runner, monkeypatch, broken_kernel):
    requests = [ScoringRequest(tuple(range(10, 20)), 1)]
    prepacked_runner = make_runner(device="cpu")
    assert prepacked_runner.lm_head.linear.prepacked is not None

    get_verified_kernels.cache_clear()
    for name in KERNELS:
        monkeypatch.setitem(KERNELS, name, broken_kernel)
    runner = make_runner(device="cpu")
    assert runner.lm_head.linear.prepacked is None
    assert 2 * runner.memory_bytes == prepacked_runner.memory_bytes
    expected = compute_logprobs(prepacked_runner, requests)
    torch.testing.assert_close(compute_logprobs(runner, requests), expected, atol=2e-4, rtol=1e-4)
