import pytest
import torch

from forearm.engine.kernels.fused_norm import fuse_rms_norms


@pytest.mark.parametrize(("architecture", "expected_count"), [("llama", 5), ("qwen3", 9), ("gemma3_text", 0)])
def test_fuse_rms_norms_preserves_logits(load_reference_model, architecture, expected_count):
    model = load_reference_model(architecture).requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.rand_like(parameter) / 10
    input_ids = torch.tensor([[5, 6, 7, 8]])
    expected = model(input_ids).logits
    assert fuse_rms_norms(model) == expected_count
    torch.testing.assert_close(model(input_ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_fuse_rms_norms_skips_different_formula(load_reference_model):
    model = load_reference_model()
    forward = model.model.norm.forward
    model.model.norm.forward = lambda hidden_states: 1.01 * forward(hidden_states)
    assert fuse_rms_norms(model) == 4
