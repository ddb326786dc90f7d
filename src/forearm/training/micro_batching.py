"""Forward and backward passes over examples, in micro-batches that are sharded across processes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched, islice

import torch
from torch import Tensor

from forearm.engine.attention import PrefixKVCache
from forearm.engine.logprobs import compute_logprobs
from forearm.engine.model_runner import ModelRunner
from forearm.engine.prefix_tree import (
    PrefixTree,
    find_majority_prefix,
    get_common_prefix_length,
    pack_sequences,
)
from forearm.engine.requests import TokenIds
from forearm.runs.distributed import all_gather_items, get_rank_and_world_size
from forearm.training.distributed import all_reduce_gradients
from forearm.training.examples import Example


@dataclass(frozen=True)
class _MicroBatch:
    indices: list[int]
    prefix: PrefixKVCache
    is_padding: bool = False
    """FSDP requires every process in every pass, so a shorter shard is padded with zero-weight passes."""


def compute_losses(runner: ModelRunner, examples: Sequence[Example], prefix: PrefixKVCache) -> list[Tensor]:
    """Return each example's loss, from one forward pass."""
    requests = [request for example in examples for request in example.requests]
    logprobs = iter(compute_logprobs(runner, requests, prefix))
    return [example.compute_loss(list(islice(logprobs, len(example.requests)))) for example in examples]


def compute_loss_values(
    runner: ModelRunner, examples: Sequence[Example], prefix: PrefixKVCache
) -> list[float]:
    """Return floats, because a gathered tensor would be unpickled onto another process's device."""
    return [float(loss) for loss in compute_losses(runner, examples, prefix)]


@torch.no_grad()
def forward_no_grad[T](
    runner: ModelRunner,
    examples: Sequence[Example],
    compute_fn: Callable[[ModelRunner, Sequence[Example], PrefixKVCache], Sequence[T]],
) -> list[T]:
    """Apply `compute_fn` to each micro-batch, and return every example's output in every process."""

    def run_local_shard() -> list[tuple[int, T]]:
        indexed_outputs: list[tuple[int, T]] = []
        for micro_batch in _get_local_micro_batches(runner, examples, caches_prefix=True):
            batch = [examples[index] for index in micro_batch.indices]
            outputs = compute_fn(runner, batch, micro_batch.prefix)
            indexed_outputs += zip(micro_batch.indices, outputs, strict=True)
        return indexed_outputs

    outputs_by_index = dict(all_gather_items(runner.limits.retry_on_oom(run_local_shard)))
    return [outputs_by_index[index] for index in range(len(examples))]


def forward_backward(
    runner: ModelRunner,
    examples: Sequence[Example],
    *,
    loss_weights: Sequence[float],
    parameters: Sequence[Tensor],
    freezes_prefix: bool = False,
) -> list[float]:
    """Set the gradients of `parameters` for the weighted sum of the losses, and return each loss.

    With `freezes_prefix`, the keys and values of a long shared prefix are constants in the backward pass.
    """

    def run_local_shard() -> list[tuple[int, float]]:
        for parameter in parameters:
            parameter.grad = None
        indices: list[int] = []
        batch_losses = []
        for micro_batch in _get_local_micro_batches(runner, examples, caches_prefix=freezes_prefix):
            batch = [examples[index] for index in micro_batch.indices]
            tree = PrefixTree.from_sequences([ids for example in batch for ids in _get_input_ids(example)])
            runner.gradient_checkpointing = len(tree.token_ids) > runner.limits.max_activation_tokens
            losses = torch.stack(compute_losses(runner, batch, micro_batch.prefix))
            weights = [
                0.0 if micro_batch.is_padding else loss_weights[index] for index in micro_batch.indices
            ]
            (losses @ torch.tensor(weights).to(losses, non_blocking=True)).backward()
            indices += micro_batch.indices
            batch_losses.append(losses.detach())
        # The losses are read after the last backward pass, because reading waits for the device.
        return list(zip(indices, [loss for losses in batch_losses for loss in losses.tolist()], strict=True))

    losses_by_index = dict(all_gather_items(runner.limits.retry_on_oom(run_local_shard)))
    all_reduce_gradients(parameters)
    return [losses_by_index[index] for index in range(len(examples))]


def _get_input_ids(example: Example) -> list[TokenIds]:
    return [request.input_ids for request in example.requests]


def _get_cacheable_ids(example: Example) -> TokenIds:
    """Exclude the prompt's last token, whose hidden state predicts the first scored token."""
    prompts = [request.token_ids[: request.prompt_length - 1] for request in example.requests]
    return prompts[0][: get_common_prefix_length(*prompts)]


def _get_aligned_micro_batches(runner: ModelRunner, examples: Sequence[Example]) -> list[_MicroBatch]:
    """Return single examples, such that every process's n-th example has the same number of sequences.

    Without prefix sharing, each sequence is a forward pass, and FSDP requires equal counts in all processes.
    """
    rank, world_size = get_rank_and_world_size()
    indices_by_pass_count: dict[int, list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        indices_by_pass_count[len({request.sequence for request in example.requests})].append(index)
    return [
        _MicroBatch([group[rank % len(group)]], runner.empty_prefix, is_padding=rank >= len(group))
        for indices in indices_by_pass_count.values()
        for group in batched(indices, world_size)
    ]


def _get_local_micro_batches(
    runner: ModelRunner, examples: Sequence[Example], *, caches_prefix: bool
) -> list[_MicroBatch]:
    if runner.is_sharded and not runner.supports_prefix_sharing:
        return _get_aligned_micro_batches(runner, examples)
    local_rank, world_size = get_rank_and_world_size()
    prefix_ids = find_majority_prefix(map(_get_cacheable_ids, examples)) if caches_prefix else ()
    prefix = runner.compute_prefix_cache(prefix_ids)
    has_prefix = [_get_cacheable_ids(example)[: prefix.length] == prefix_ids for example in examples]

    def get_uncached_ids(index: int) -> list[TokenIds]:
        start = prefix.length if has_prefix[index] else 0
        return [token_ids[start:] for token_ids in _get_input_ids(examples[index])]

    def pack_shard(rank: int) -> list[_MicroBatch]:
        return [
            _MicroBatch(indices, batch_prefix)
            for uses_prefix, batch_prefix in ((True, prefix), (False, runner.empty_prefix))
            for indices in pack_sequences(
                [
                    index
                    for index in range(rank, len(examples), world_size)
                    if has_prefix[index] == uses_prefix
                ],
                get_uncached_ids,
                runner.limits.max_num_batched_tokens,
            )
        ]

    micro_batches = pack_shard(local_rank)
    if runner.is_sharded:
        padding_count = max(len(pack_shard(rank)) for rank in range(world_size)) - len(micro_batches)
        micro_batches += [_MicroBatch([0], runner.empty_prefix, is_padding=True)] * padding_count
    return micro_batches
