"""Greedy and top-k sampling of the next token, with one RNG per sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forearm.engine.hardware import are_cuda_kernels_enabled
from forearm.engine.sequence import SequenceState

TOP_K = 50


def append_next_tokens(logits: Tensor, sequences: Sequence[SequenceState]) -> Tensor:
    """Sample from `logits` [sequences, vocab_size], and append the tokens to the unfinished sequences.

    Return the token ids of all sequences, as [sequences, 1].
    """
    token_column = _sample_tokens(logits, sequences)
    logprobs = [0.0] * len(sequences)
    if any(sequence.cumulative_logprob is not None for sequence in sequences):
        logprobs = logits.log_softmax(-1, dtype=torch.float32).gather(1, token_column)[:, 0].tolist()
    token_ids = token_column[:, 0].tolist()
    for sequence, token_id, logprob in zip(sequences, token_ids, logprobs, strict=True):
        if not sequence.is_finished:
            sequence.append_token(token_id, logprob)
    return token_column


def _sample_tokens(logits: Tensor, sequences: Sequence[SequenceState]) -> Tensor:
    """Use inverse transform sampling. A greedy sequence has the quantile 0, which selects the argmax."""
    if not any(sequence.temperature for sequence in sequences):
        return logits.max(-1, keepdim=True).indices
    top_logits, top_ids = logits.topk(min(TOP_K, logits.shape[-1]))
    parameters = [
        (float(sequence.temperature), sequence.rng.random()) if sequence.temperature else (1.0, 0.0)
        for sequence in sequences
    ]
    if not are_cuda_kernels_enabled(logits.device):
        top_logits, top_ids = top_logits.cpu(), top_ids.cpu()
    # A blocking copy would wait for the forward pass.
    temperatures, quantiles = torch.tensor(parameters).to(top_logits.device, non_blocking=True).unbind(1)
    cumulative_probabilities = (top_logits.float() / temperatures[:, None]).softmax(-1).cumsum(-1)
    ranks = (cumulative_probabilities[:, :-1] < quantiles[:, None]).sum(-1, keepdim=True)
    return top_ids.gather(1, ranks).to(logits.device)
