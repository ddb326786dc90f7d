import pytest
import torch

from forearm.engine.hidden_states import compute_hidden_states
from forearm.engine.requests import ScoringRequest


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_compute_hidden_states_matches_transformers_and_skips_later_layers(
    make_runner, load_reference_model, make_token_sequences, architecture
):
    runner = make_runner(architecture)
    runner.layers[1].register_forward_pre_hook(lambda *_: pytest.fail("The layer after layer_count ran."))
    reference_model = load_reference_model(architecture)
    requests = [ScoringRequest(token_ids, 1) for token_ids in make_token_sequences(0, count=4)]
    for request, actual in zip(requests, compute_hidden_states(runner, requests, layer_count=1), strict=True):
        output = reference_model(torch.tensor([request.input_ids]), output_hidden_states=True)
        torch.testing.assert_close(actual.cpu(), output.hidden_states[1][0], atol=1e-4, rtol=1e-4)
