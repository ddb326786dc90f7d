import pytest
import torch

from forearm.engine.gradients import compute_one_hot_gradients
from forearm.engine.requests import ScoringRequest


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_compute_one_hot_gradients_matches_autograd(make_runner, load_reference_model, architecture):
    reference_model = load_reference_model(architecture)
    request = ScoringRequest(tuple(range(10, 30)), 15)
    token_ids = torch.tensor(request.token_ids)
    embedding_weight = reference_model.get_input_embeddings().weight
    one_hot = torch.nn.functional.one_hot(token_ids, len(embedding_weight)).float().requires_grad_()
    logits = reference_model(inputs_embeds=(one_hot @ embedding_weight)[None]).logits[0, 14:-1]
    logits.log_softmax(-1).gather(1, token_ids[15:, None]).sum().backward()
    expected = one_hot.grad[5:9]

    actual = compute_one_hot_gradients(make_runner(architecture), request, start=5, stop=9).cpu()
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert torch.equal(actual.topk(3).indices, expected.topk(3).indices)
