"""Attention over a prefix tree. transformers runs the layers and delegates their attention to a backend."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from forearm.engine.hardware import are_cuda_kernels_enabled
from forearm.engine.kernels.flex_tree_attention import build_block_mask, compute_flex_attention
from forearm.engine.prefix_tree import OPEN_SUBTREE_END, PrefixTree

ATTENTION_IMPLEMENTATION = "forearm"
UNLIMITED_WINDOW = 2**31
MIN_FLEX_TOKENS = 513
"""A smaller tree is one block, which takes one kernel without compilation."""

KVWriter = Callable[[int, Tensor, Tensor], None]
"""Receives a layer's index, keys and values. Both tensors are [kv_heads, tokens, head_dim]."""


class AttentionBackend(Protocol):
    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, *, layer_index: int, window_size: int
    ) -> Tensor:
        """Map a scaled `query` [heads, tokens, head_dim] to the output [tokens, heads, head_dim]."""


@dataclass(frozen=True)
class PrefixKVCache:
    """The keys and values of a prefix that precedes every sequence of a batch."""

    length: int
    layers: dict[int, tuple[Tensor, Tensor]]
    """Maps a layer index to its keys and values, both [kv_heads, length, head_dim]."""


def get_window_size(config: Any, layer_index: int) -> int:
    layer_types = getattr(config, "layer_types", None)
    if layer_types is not None and layer_types[layer_index] != "sliding_attention":
        return UNLIMITED_WINDOW
    return getattr(config, "sliding_window", None) or UNLIMITED_WINDOW


def make_additive_mask(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(is_visible, dtype=dtype).masked_fill_(~is_visible, -torch.inf)


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _attention_mask: None,
    *,
    attention_backend: AttentionBackend,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' `AttentionInterface` for a batch dimension of 1."""
    output = attention_backend.compute_attention(
        query[0] * scaling,
        key[0],
        value[0],
        layer_index=module.layer_idx,
        window_size=get_window_size(module.config, module.layer_idx),
    )
    return output[None], None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _dispatch_attention)


class TreeAttention:
    """Blockwise attention. A block of queries attends only to its nodes and their ancestors.

    No [nodes, nodes] mask is ever allocated.
    """

    def __init__(
        self,
        tree: PrefixTree,
        prefix: PrefixKVCache,
        *,
        device: torch.device,
        kv_writer: KVWriter | None = None,
    ) -> None:
        self._prefix = prefix
        self._device = device
        self._kv_writer = kv_writer
        # Node indices in this class count the prefix's tokens first.
        self._depths = torch.cat([torch.arange(prefix.length), torch.tensor(tree.depths) + prefix.length])
        subtree_ends = [OPEN_SUBTREE_END] * prefix.length + tree.subtree_ends
        self._subtree_ends = torch.tensor(subtree_ends) + prefix.length
        self._block_size = _get_block_size(device, max_depth=int(self._depths.max()))
        self._blocks_by_window_size: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._block_masks: dict[int, Any] = {}
        self.positions = self._depths[prefix.length :].to(device)

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, *, layer_index: int, window_size: int
    ) -> Tensor:
        if self._kv_writer:
            self._kv_writer(layer_index, key, value)
        if self._prefix.length:
            prefix_keys, prefix_values = self._prefix.layers[layer_index]
            key = torch.cat([prefix_keys, key], dim=1)
            value = torch.cat([prefix_values, value], dim=1)
        compute_blockwise = partial(self._compute_blockwise_attention, window_size=window_size)
        if query.shape[1] < MIN_FLEX_TOKENS or not are_cuda_kernels_enabled(self._device):
            return compute_blockwise(query, key, value)
        if window_size not in self._block_masks:
            self._block_masks[window_size] = build_block_mask(
                self._depths,
                self._subtree_ends,
                prefix_length=self._prefix.length,
                window_size=window_size,
                device=self._device,
            )
        return compute_flex_attention(
            query, key, value, block_mask=self._block_masks[window_size], fallback=compute_blockwise
        )

    def _compute_blockwise_attention(
        self, query: Tensor, key: Tensor, value: Tensor, *, window_size: int
    ) -> Tensor:
        head_count, _, head_dim = query.shape
        kv_head_count = len(key)
        if window_size not in self._blocks_by_window_size:
            self._blocks_by_window_size[window_size] = [
                self._build_block(
                    start, window_size=window_size, group_size=head_count // kv_head_count, dtype=query.dtype
                )
                for start in range(self._prefix.length, len(self._depths), self._block_size)
            ]
        blocks = self._blocks_by_window_size[window_size]
        outputs = []
        for query_block, (key_indices, mask) in zip(query.split(self._block_size, 1), blocks, strict=True):
            # Query heads with the same KV head become additional rows, so the keys are not repeated.
            output = _compute_masked_attention(
                query=query_block.reshape(kv_head_count, -1, head_dim),
                key=key.index_select(1, key_indices),
                value=value.index_select(1, key_indices),
                mask=mask,
            )
            outputs.append(output.reshape(head_count, query_block.shape[1], -1).transpose(0, 1))
        return torch.cat(outputs)

    def _build_block(
        self, start: int, *, window_size: int, group_size: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Return the key indices of the query block from node `start`, and its additive mask.

        The mask is [group_size * queries, keys], for `group_size` query heads per KV head.
        """
        query_indices = torch.arange(start, min(start + self._block_size, len(self._depths)))
        key_indices = (self._subtree_ends[: query_indices[-1] + 1] > start).nonzero()[:, 0]
        is_visible = key_indices <= query_indices[:, None]
        is_visible &= self._subtree_ends[key_indices] > query_indices[:, None]
        is_visible &= self._depths[query_indices, None] - self._depths[key_indices] < window_size
        is_attended = is_visible.any(0)
        mask = make_additive_mask(is_visible[:, is_attended].to(self._device), dtype)
        return key_indices[is_attended].to(self._device), mask.repeat(group_size, 1)


def _get_block_size(device: torch.device, max_depth: int) -> int:
    if device.type != "cpu":
        return 512
    return 128 if max_depth > 256 else 64


def _compute_masked_attention(*, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16:  # the fused kernel is over 2x slower in this case
        return torch.baddbmm(mask, query, key.mT).softmax(-1) @ value
    return torch.nn.functional.scaled_dot_product_attention(
        query[None], key[None], value[None], attn_mask=mask, scale=1
    )[0]
