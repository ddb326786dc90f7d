"""Token log-probabilities. Shared prefixes are computed once, and logits only for scored positions."""

import inspect
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from forearm.core.progress import ProgressCallback
from forearm.engine.attention import PrefixKVCache
from forearm.engine.logits_head import LogitsHead
from forearm.engine.model_runner import ModelRunner
from forearm.engine.prefix_tree import PrefixTree, get_common_prefix_length, pack_sequences
from forearm.engine.requests import ScoringRequest


def compute_logprobs(
    runner: ModelRunner, requests: Sequence[ScoringRequest], prefix: PrefixKVCache | None = None
) -> list[Tensor]:
    """Score one micro-batch differentiably. `prefix` must cache a prefix of every request's prompt.

    A request's result is [positions], or [positions, k] if it has `candidate_token_ids`.
    """
    states, request_rows = _compute_scored_states(runner, requests, prefix or runner.empty_prefix)
    target_ids = [_get_target_ids(request) for request in requests]
    rows = torch.cat(
        [
            rows.repeat_interleave(ids.shape[1:].numel())
            for rows, ids in zip(request_rows, target_ids, strict=True)
        ]
    )
    # The targets are sorted on the host, so that a chunk's are a slice and nothing waits for the device.
    rows, order = rows.sort(stable=True)
    chunk_size = runner.limits.max_logits_rows
    starts = torch.arange(0, len(states) + chunk_size, chunk_size)
    boundaries = torch.searchsorted(rows, starts).tolist()
    indices = torch.stack([rows, torch.cat([ids.flatten() for ids in target_ids])[order], order.argsort()])
    flat_rows, flat_target_ids, inverse_order = indices.to(runner.device, non_blocking=True)
    lm_head = runner.lm_head
    has_dense_head = lm_head.weight.is_floating_point() and lm_head.weight.shape[1:] == states.shape[1:]
    use_analytic_gradient = runner.supports_prefix_sharing and states.requires_grad and has_dense_head
    chunk_logprobs, chunk_gradients = [], []
    for chunk, (start, stop) in zip(states.split(chunk_size), pairwise(boundaries), strict=False):
        logits = _compute_logits(runner, chunk.detach() if use_analytic_gradient else chunk)
        vocab_logprobs = logits.log_softmax(-1, dtype=torch.float32)
        targets = flat_rows[start:stop] % chunk_size, flat_target_ids[start:stop]
        chunk_logprobs.append(vocab_logprobs[targets])
        if use_analytic_gradient:
            chunk_gradients.append(_compute_state_gradients(lm_head, logits, vocab_logprobs.exp_(), targets))
    logprobs = torch.cat(chunk_logprobs) if chunk_logprobs else torch.zeros(0, device=runner.device)
    if chunk_gradients:
        # The added term is zero, and its gradient with respect to `states` is `chunk_gradients`.
        logprobs = logprobs + ((states - states.detach())[flat_rows] * torch.cat(chunk_gradients)).sum(-1)
    request_logprobs = logprobs[inverse_order].split([ids.numel() for ids in target_ids])
    return [values.view_as(ids) for values, ids in zip(request_logprobs, target_ids, strict=True)]


class TopLogprobs(NamedTuple):
    logprobs: Tensor
    token_ids: Tensor
    """Both are [positions, top_k]."""
    completion_logprobs: Tensor
    """[positions], of the request's own tokens."""


def compute_top_logprobs(
    runner: ModelRunner, requests: Sequence[ScoringRequest], top_k: int, prefix: PrefixKVCache | None = None
) -> list[TopLogprobs]:
    """Return every request's `top_k` most probable tokens at each position, on the CPU."""
    states, request_rows = _compute_scored_states(runner, requests, prefix or runner.empty_prefix)
    rows = torch.cat(request_rows)
    completion_ids = torch.tensor(
        [token_id for request in requests for token_id in request.token_ids[request.prompt_length :]]
    )
    outputs = TopLogprobs(
        torch.empty(len(rows), top_k), torch.empty(len(rows), top_k, dtype=torch.long), torch.empty(len(rows))
    )
    chunk_size = runner.limits.max_logits_rows
    for chunk_index, chunk in enumerate(states.split(chunk_size)):
        vocab_logprobs = _compute_logits(runner, chunk).log_softmax(-1, dtype=torch.float32)
        in_chunk = rows // chunk_size == chunk_index
        chunk_rows = rows[in_chunk] % chunk_size
        top = vocab_logprobs.topk(top_k)
        outputs.logprobs[in_chunk] = top.values[chunk_rows].cpu()
        outputs.token_ids[in_chunk] = top.indices[chunk_rows].cpu()
        outputs.completion_logprobs[in_chunk] = vocab_logprobs[chunk_rows, completion_ids[in_chunk]].cpu()
    lengths = list(map(len, request_rows))
    return [TopLogprobs(*parts) for parts in zip(*(output.split(lengths) for output in outputs), strict=True)]


@torch.no_grad()
def map_micro_batches[T](
    runner: ModelRunner,
    requests: Sequence[ScoringRequest],
    compute_fn: Callable[[ModelRunner, Sequence[ScoringRequest], PrefixKVCache], Sequence[T]],
    advance: ProgressCallback = lambda _: None,
) -> list[T]:
    """Apply `compute_fn` to micro-batches that fit in memory, and return its results in request order.

    `compute_fn` receives the KV cache of the prefix that is common to all `requests`.
    """
    results: dict[int, T] = {}

    def compute_pending_results() -> None:
        # The last prompt token predicts the first scored token, so it cannot be in the cached prefix.
        prefix_length = min(
            get_common_prefix_length(*(request.input_ids for request in requests)),
            min(request.prompt_length for request in requests) - 1,
        )
        prefix = runner.compute_prefix_cache(requests[0].token_ids[:prefix_length])
        for indices in pack_sequences(
            [index for index in range(len(requests)) if index not in results],
            lambda index: [requests[index].input_ids[prefix.length :]],
            runner.limits.max_num_batched_tokens,
        ):
            batch = [requests[index] for index in indices]
            results.update(zip(indices, compute_fn(runner, batch, prefix), strict=True))
            advance(len(indices))

    if requests:
        runner.limits.retry_on_oom(compute_pending_results)
    return [results[index] for index in range(len(requests))]


def _compute_state_gradients(
    lm_head: LogitsHead, logits: Tensor, probabilities: Tensor, targets: tuple[Tensor, Tensor]
) -> Tensor:
    """Return the gradient of each target's logprob with respect to its hidden state. Mutates `probabilities`.

    With a frozen LM head W, that of log p(t) is W[t] − p·W, so autograd does not have to retain the logits.
    A logit scale or soft cap multiplies each row of W by its derivative.
    """

    def get_head_weights(rows: Tensor, token_ids: Tensor) -> Tensor:
        return lm_head.apply_derivative(lm_head.weight[token_ids].float(), logits[rows, token_ids][:, None])

    # The top token's row is subtracted from both terms. In bfloat16 they would cancel where p(t) is near 1.
    top_token_ids = logits.argmax(-1)
    probabilities[torch.arange(len(logits), device=logits.device), top_token_ids] -= 1
    mean_weights = lm_head.apply_derivative(probabilities, logits).to(lm_head.weight.dtype) @ lm_head.weight
    rows, _ = targets
    return (
        get_head_weights(*targets) - get_head_weights(rows, top_token_ids[rows]) - mean_weights[rows].float()
    )


def _get_target_ids(request: ScoringRequest) -> Tensor:
    if request.candidate_token_ids is not None:
        return torch.tensor(request.candidate_token_ids, dtype=torch.long)
    return torch.tensor(request.token_ids[request.prompt_length :], dtype=torch.long)


def _compute_scored_states(
    runner: ModelRunner, requests: Sequence[ScoringRequest], prefix: PrefixKVCache
) -> tuple[Tensor, list[Tensor]]:
    """Return the distinct states that predict a scored token, and every request's row indices into them.

    The indices are on the CPU. The states are hidden states with prefix sharing. Without it they are the
    model's logits, because the model may post-process the output of its LM head.
    """
    if not runner.supports_prefix_sharing:
        sequences = list(dict.fromkeys(request.sequence for request in requests))
        logits = [_compute_scored_logits(runner, sequence) for sequence in sequences]
        row_counts = list(map(len, logits))
        rows_by_sequence = dict(zip(sequences, torch.arange(sum(row_counts)).split(row_counts), strict=True))
        return torch.cat(logits), [rows_by_sequence[request.sequence] for request in requests]
    tree = PrefixTree.from_sequences([request.input_ids[prefix.length :] for request in requests])
    scored_nodes = [
        node
        for request, path in zip(requests, tree.paths, strict=True)
        for node in path[request.prompt_length - 1 - prefix.length :]
    ]
    node_indices = torch.tensor(scored_nodes, dtype=torch.long)
    unique_nodes, rows = node_indices.unique(return_inverse=True)
    unique_nodes = unique_nodes.to(runner.device, non_blocking=True)
    lengths = [request.completion_length for request in requests]
    return runner.forward_tree(tree, prefix)[unique_nodes], list(rows.split(lengths))


def _compute_scored_logits(runner: ModelRunner, request: ScoringRequest) -> Tensor:
    input_ids = torch.tensor([request.input_ids], device=runner.device)
    position_count = request.completion_length
    has_logits_to_keep = "logits_to_keep" in inspect.signature(runner.model.forward).parameters
    options = {"logits_to_keep": position_count} if has_logits_to_keep else {}
    logits: Tensor = runner.model(input_ids, use_cache=False, **options).logits[0]
    return logits[len(logits) - position_count :].clone()  # a view would retain the prompt's logits


def _compute_logits(runner: ModelRunner, states: Tensor) -> Tensor:
    logits: Tensor = runner.lm_head(states) if runner.supports_prefix_sharing else states
    return logits
