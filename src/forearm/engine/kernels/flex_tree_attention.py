"""Tree attention as one compiled `flex_attention` kernel, which skips the blocks that the mask hides."""

import logging
from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from forearm.engine.hardware import is_oom_error

logger = logging.getLogger(__name__)

BLOCK_SIZE = 128

AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]

_is_variant_usable: dict[Hashable, bool] = {}


def build_block_mask(
    depths: Tensor, subtree_ends: Tensor, *, prefix_length: int, window_size: int, device: torch.device
) -> BlockMask:
    """Build the mask from CPU tensors over all nodes. The first `prefix_length` nodes are not queries."""
    key_count = len(depths)
    query_count = key_count - prefix_length
    padding = (0, -key_count % BLOCK_SIZE)
    # Query q sees key k if first_queries[k] <= q < end_queries[k], within the window.
    first_queries = torch.nn.functional.pad(torch.arange(key_count) - prefix_length, padding)
    end_queries = torch.nn.functional.pad((subtree_ends - prefix_length).clamp(max=query_count), padding)
    query_starts = torch.arange(0, query_count, BLOCK_SIZE)[:, None]
    is_visible = first_queries[::BLOCK_SIZE] < query_starts + BLOCK_SIZE
    is_visible &= end_queries.view(-1, BLOCK_SIZE).amax(1) > query_starts
    end_depths = torch.nn.functional.pad((depths + window_size).clamp(max=2**31 - 1), padding)
    query_depths = torch.nn.functional.pad(depths[prefix_length:], (0, -query_count % BLOCK_SIZE))
    first_queries, end_queries, end_depths, query_depths = (
        tensor.to(device, torch.int32) for tensor in (first_queries, end_queries, end_depths, query_depths)
    )

    def is_key_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_ancestor = (first_queries[key] <= query) & (query < end_queries[key])
        return is_ancestor & (query_depths[query] < end_depths[key])

    block_counts = is_visible.sum(1)
    block_indices = is_visible.int().argsort(dim=1, descending=True, stable=True)
    return BlockMask.from_kv_blocks(
        block_counts[None, None].to(device, torch.int32),
        block_indices[None, None].to(device, torch.int32),
        BLOCK_SIZE=BLOCK_SIZE,
        mask_mod=is_key_visible,
        seq_lengths=(query_count, key_count),
    )


def compute_flex_attention(
    query: Tensor, key: Tensor, value: Tensor, *, block_mask: BlockMask, fallback: AttentionFunction
) -> Tensor:
    """Map a scaled `query` [heads, tokens, head_dim] to the output [tokens, heads, head_dim].

    The first inputs of every variant are a self-test against `fallback`. After an error or a mismatch,
    that variant uses `fallback`.
    """

    def compute_compiled(*tensors: Tensor) -> Tensor:
        # One memory layout avoids recompilation.
        query, key, value = (tensor.transpose(0, 1).contiguous() for tensor in tensors)
        return _get_compiled_attention()(query, key, value, block_mask)

    variant = (query.dtype, len(query), len(key), key.shape[2], value.shape[2], query.requires_grad)
    try:
        if variant not in _is_variant_usable:
            _run_self_test(compute_compiled, fallback, (query, key, value))
            _is_variant_usable[variant] = True
        if _is_variant_usable[variant]:
            return compute_compiled(query, key, value)
    except Exception as error:  # the compiler's errors have no common base class
        # Gradient checkpointing ends its recomputation with an exception.
        if is_oom_error(error) or type(error).__module__ == "torch.utils.checkpoint":
            raise
        reason = str(error).partition("\n")[0]
        logger.info(
            f"Falling back to slower attention: flex_attention raised {type(error).__name__}: {reason}"
        )
        _is_variant_usable[variant] = False
    return fallback(query, key, value)


def _run_self_test(
    attention_fn: AttentionFunction, expected_fn: AttentionFunction, inputs: tuple[Tensor, ...]
) -> None:
    """Raise `ValueError` unless the outputs agree, and the gradients if the query requires one."""
    has_gradient = inputs[0].requires_grad
    # Random values make the tolerance independent of the scale of the model's activations.
    generator = torch.Generator(inputs[0].device).manual_seed(0)
    probes = [
        torch.empty_like(tensor).normal_(std=0.5, generator=generator).requires_grad_(has_gradient)
        for tensor in inputs
    ]

    def compute_results(compute_fn: AttentionFunction) -> list[Tensor]:
        # These hooks replace those of gradient checkpointing, whose recomputation omits this test.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            output = compute_fn(*probes)
        gradients = torch.autograd.grad(output, probes, output.detach()) if has_gradient else ()
        return [tensor.detach().float() for tensor in (output, *gradients)]

    for actual, expected in zip(compute_results(attention_fn), compute_results(expected_fn), strict=True):
        relative_error = float((actual - expected).norm() / expected.norm())
        if not relative_error < (1e-3 if inputs[0].dtype == torch.float32 else 0.05):
            raise ValueError(f"the self-test has relative_error={relative_error:.3g}")


def _attend(query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask) -> Tensor:
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = flex_attention(query, key, value, block_mask=block_mask, scale=1.0, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output[0].transpose(0, 1)


@cache
def _get_compiled_attention() -> Callable[[Tensor, Tensor, Tensor, BlockMask], Tensor]:
    return torch.compile(_attend, dynamic=True, fullgraph=True)
