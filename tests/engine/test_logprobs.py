import random
from types import SimpleNamespace

import pytest
import torch

from forearm.core.errors import ForearmError
from forearm.engine.logits_head import LogitsHead
from forearm.engine.logprobs import (
    _compute_state_gradients,
    compute_logprobs,
    compute_top_logprobs,
    map_micro_batches,
)
from forearm.engine.requests import ScoringRequest


def compute_reference_logprobs(model, request):
    """Return [positions, vocab_size] for the scored positions."""
    return model(torch.tensor([request.input_ids])).logits[0, request.prompt_length - 1 :].log_softmax(-1)


def compute_sequence_logprobs(runner, requests):
    return [float(logprobs.sum()) for logprobs in map_micro_batches(runner, requests, compute_logprobs)]


@pytest.mark.parametrize("seed", range(2))
def test_compute_logprobs_matches_transformers(
    make_runner, load_reference_model, make_token_sequences, architecture, seed
):
    runner = make_runner(architecture)
    reference_model = load_reference_model(architecture)
    assert runner.supports_prefix_sharing == (architecture != "lfm2")
    runner.limits.max_num_batched_tokens = 200
    requests = [
        ScoringRequest(token_ids, random.Random(seed).randint(2, len(token_ids) - 1))
        for token_ids in make_token_sequences(seed)
    ]
    for request, actual in zip(requests, map_micro_batches(runner, requests, compute_logprobs), strict=True):
        target_ids = torch.tensor(request.token_ids[request.prompt_length :])
        expected = compute_reference_logprobs(reference_model, request).gather(1, target_ids[:, None])[:, 0]
        torch.testing.assert_close(actual.cpu(), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_compute_logprobs_scores_candidate_tokens(make_runner, load_reference_model, architecture):
    request = ScoringRequest((5, 6, 7, 8, 9), 3, candidate_token_ids=((8, 20, 21), (30, 31, 9)))
    vocab_logprobs = compute_reference_logprobs(load_reference_model(architecture), request)
    (actual,) = compute_logprobs(make_runner(architecture), [request])
    expected = vocab_logprobs.gather(1, torch.tensor(request.candidate_token_ids))
    torch.testing.assert_close(actual.cpu(), expected, atol=2e-4, rtol=1e-4)


def test_equal_sequences_share_a_forward_pass_without_prefix_sharing(make_runner, load_reference_model):
    requests = [
        ScoringRequest((5, 6, 7, 8, 9), 3),
        ScoringRequest((5, 6, 7, 4), 3),
        ScoringRequest((5, 6, 7, 8, 9), 3, candidate_token_ids=((20, 21), (30, 31))),
    ]
    runner, calls = make_runner("lfm2"), []
    with runner.model.register_forward_hook(lambda *_: calls.append(None)):
        _, _, actual = compute_logprobs(runner, requests)
    assert len(calls) == 2
    vocab_logprobs = compute_reference_logprobs(load_reference_model("lfm2"), requests[2])
    expected = vocab_logprobs.gather(1, torch.tensor(requests[2].candidate_token_ids))
    torch.testing.assert_close(actual.cpu(), expected, atol=2e-4, rtol=1e-4)


def test_compute_top_logprobs_matches_transformers(make_runner, load_reference_model):
    requests = [ScoringRequest((5, 6, 7, 8, 9), 3), ScoringRequest((5, 6, 4), 1)]
    runner = make_runner()
    runner.limits.max_logits_rows = 3  # a request's rows are in two chunks
    for request, result in zip(requests, compute_top_logprobs(runner, requests, top_k=4), strict=True):
        vocab_logprobs = compute_reference_logprobs(load_reference_model(), request)
        expected = vocab_logprobs.topk(4)
        torch.testing.assert_close(result.logprobs, expected.values, atol=2e-4, rtol=1e-4)
        assert torch.equal(result.token_ids, expected.indices)
        completion_ids = torch.tensor(request.token_ids[request.prompt_length :])
        expected_logprobs = vocab_logprobs.gather(1, completion_ids[:, None])[:, 0]
        torch.testing.assert_close(result.completion_logprobs, expected_logprobs, atol=2e-4, rtol=1e-4)


def test_compute_logprobs_in_bfloat16_approximates_float32(make_runner, make_token_sequences):
    requests = [ScoringRequest(token_ids, 2) for token_ids in make_token_sequences(0, count=5)]
    runner = make_runner(dtype="bfloat16")
    assert runner.supports_prefix_sharing
    expected = compute_sequence_logprobs(make_runner(), requests)
    assert compute_sequence_logprobs(runner, requests) == pytest.approx(expected, rel=0.02)


def test_gradient_of_a_nearly_certain_token_is_accurate_in_bfloat16():
    """The tempered losses divide this gradient by 1 − p."""
    weight = torch.randn(50, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    lm_head = LogitsHead(SimpleNamespace(weight=weight), config=None)
    logits = torch.zeros(1, 50).index_fill(1, torch.tensor(7), 13.0).bfloat16()
    probabilities = logits.double().softmax(-1)
    expected = weight[7].double() - probabilities @ weight.double()
    actual = _compute_state_gradients(
        lm_head, logits, probabilities.float(), (torch.tensor([0]), torch.tensor([7]))
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_map_micro_batches_halves_limits_after_oom(make_runner, make_token_sequences, raise_oom_above_limit):
    runner = make_runner()
    sequences = make_token_sequences(1, count=20, max_suffix_length=30)
    requests = [ScoringRequest(token_ids, 2) for token_ids in sequences]
    expected = compute_sequence_logprobs(runner, requests)

    raise_oom_above_limit(runner, max_tokens=120)
    assert compute_sequence_logprobs(runner, requests) == pytest.approx(expected, abs=1e-3)
    assert runner.limits.max_num_batched_tokens < 640

    raise_oom_above_limit(runner, max_tokens=0)
    with pytest.raises(ForearmError, match=r"Out of memory on .* the minimum"):
        compute_sequence_logprobs(runner, requests)
