import pytest
import torch

from forearm.core.errors import InputError
from forearm.engine.attention import TreeAttention
from forearm.engine.logprobs import compute_logprobs
from forearm.engine.lora import init_lora_weights
from forearm.engine.requests import ScoringRequest

REQUEST = ScoringRequest(tuple(range(10, 20)), 1)


def make_adapter(runner, seed):
    rng = torch.Generator().manual_seed(seed)
    return {
        name: (lora_a, lora_b.normal_(std=0.1, generator=rng))
        for name, (lora_a, lora_b) in init_lora_weights(runner.get_lora_shapes(), 2, seed).items()
    }


def score_request(runner):
    return compute_logprobs(runner, [REQUEST])[0].cpu()


def score_reference(model):
    token_ids = torch.tensor(REQUEST.token_ids)
    return model(token_ids[None]).logits[0, :-1].log_softmax(-1).gather(1, token_ids[1:, None])[:, 0]


def test_activate_adapters_matches_merged_weights(make_runner, load_reference_model):
    runner = make_runner()
    reference_model = load_reference_model().requires_grad_(False)
    adapters = [make_adapter(runner, seed) for seed in range(2)]
    for adapter in adapters:
        for name, (lora_a, lora_b) in adapter.items():
            reference_model.get_submodule(name).weight.add_(lora_b @ lora_a)
    with runner.activate_adapters(adapters):
        actual = score_request(runner)
    torch.testing.assert_close(actual, score_reference(reference_model), atol=2e-4, rtol=1e-4)


def test_activate_adapters_nests_and_restores_after_error(make_runner):
    runner = make_runner()
    base_logprobs = score_request(runner)
    with runner.activate_adapters([make_adapter(runner, 0)]):
        adapter_logprobs = score_request(runner)
        assert not torch.allclose(adapter_logprobs, base_logprobs)
        with runner.activate_adapters([]):
            assert torch.equal(score_request(runner), base_logprobs)
        with pytest.raises(KeyboardInterrupt), runner.activate_adapters([make_adapter(runner, 1)]):
            raise KeyboardInterrupt
        assert torch.equal(score_request(runner), adapter_logprobs)
    assert torch.equal(score_request(runner), base_logprobs)


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj", "model.layers.9.self_attn.q_proj"])
def test_activate_adapters_rejects_mismatched_module(make_runner, name):
    adapter = init_lora_weights({name: (7, 32)}, rank=2, seed=0)
    with pytest.raises(InputError, match=rf"{name} .*\(7, 32\)"), make_runner().activate_adapters([adapter]):
        pass


def test_gradient_checkpointing_preserves_gradients(make_runner):
    runner = make_runner()
    adapter = {
        name: tuple(factor.to(runner.device).requires_grad_() for factor in factors)
        for name, factors in make_adapter(runner, 0).items()
    }
    parameters = [factor for factors in adapter.values() for factor in factors]
    with runner.activate_adapters([adapter]):
        expected = torch.autograd.grad(score_request(runner).sum(), parameters)
        runner.gradient_checkpointing = True
        actual = torch.autograd.grad(score_request(runner).sum(), parameters)
    torch.testing.assert_close(actual, expected)


def test_model_runner_restores_attention_if_self_test_fails(make_runner, load_reference_model, monkeypatch):
    compute_attention = TreeAttention.compute_attention
    monkeypatch.setattr(
        TreeAttention, "compute_attention", lambda *args, **kwargs: -compute_attention(*args, **kwargs)
    )
    runner = make_runner()
    assert not runner.supports_prefix_sharing
    expected = score_reference(load_reference_model())
    torch.testing.assert_close(score_request(runner), expected, atol=2e-4, rtol=1e-4)
