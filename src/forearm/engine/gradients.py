"""Gradients of a completion's log-probability with respect to the prompt's tokens."""

import torch
from torch import Tensor

from forearm.engine.logprobs import compute_logprobs
from forearm.engine.model_runner import ModelRunner
from forearm.engine.requests import ScoringRequest


def compute_one_hot_gradients(runner: ModelRunner, request: ScoringRequest, start: int, stop: int) -> Tensor:
    """Return d(logprob)/d(one-hot input) for positions `start:stop`, as [positions, vocab_size].

    The result is on `runner.device`.
    """
    prefix = runner.compute_prefix_cache(request.token_ids[:start])
    embedding = runner.model.get_input_embeddings()
    input_embeddings: list[Tensor] = []

    def capture_embeddings(_module: object, _inputs: object, output: Tensor) -> Tensor:
        input_embeddings.append(output.detach().requires_grad_())
        return input_embeddings[0]

    with embedding.register_forward_hook(capture_embeddings):
        logprob = compute_logprobs(runner, [request], prefix)[0].sum()
        (embedding_gradients,) = torch.autograd.grad(logprob, input_embeddings)
    position_gradients = embedding_gradients[0, start - prefix.length : stop - prefix.length]
    one_hot_gradients: Tensor = position_gradients @ embedding.weight.T
    return one_hot_gradients
