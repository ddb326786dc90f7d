"""A Triton kernel for the attention of one decode step over a paged KV cache."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator, no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

MIN_DOT_SIZE = 16
"""`tl.dot` requires every dimension to be at least this."""


@triton.jit(do_not_specialize=["table_stride", "prefix_length", "window_size"])
def _attend_to_pages(
    query, key, value, output, key_pool, value_pool, lengths, block_table,
    query_head_stride, query_row_stride, key_head_stride, key_row_stride, value_head_stride, value_row_stride,
    table_stride, prefix_length, window_size,
    KV_HEAD_COUNT: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr, DIM_TILE: tl.constexpr, KEY_TILE: tl.constexpr,
):  # fmt: skip
    """One program computes the query heads of one KV head of one row, with an online softmax."""
    row = tl.program_id(0)
    kv_head = tl.program_id(1)
    group_indices = tl.arange(0, GROUP_TILE)
    heads = kv_head * GROUP_SIZE + group_indices
    dims = tl.arange(0, DIM_TILE)
    is_dim = dims < HEAD_DIM
    is_query = (group_indices < GROUP_SIZE)[:, None] & is_dim[None, :]
    query_offsets = row * query_row_stride + heads[:, None] * query_head_stride + dims[None, :]
    queries = tl.load(query + query_offsets, is_query, 0.0)
    new_key = tl.load(key + row * key_row_stride + kv_head * key_head_stride + dims, is_dim, 0.0)
    new_value = tl.load(value + row * value_row_stride + kv_head * value_head_stride + dims, is_dim, 0.0)
    length = tl.load(lengths + row * table_stride)
    blocks = block_table + row * table_stride

    new_slot = prefix_length + tl.load(blocks + length // BLOCK_SIZE) * BLOCK_SIZE + length % BLOCK_SIZE
    new_offsets = (new_slot.to(tl.int64) * KV_HEAD_COUNT + kv_head) * HEAD_DIM + dims
    tl.store(key_pool + new_offsets, new_key, is_dim)
    tl.store(value_pool + new_offsets, new_value, is_dim)

    # The new token initializes the softmax from registers, so the loop never reads the stores above.
    max_logits = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1)
    denominators = tl.full([GROUP_TILE], 1.0, tl.float32)
    numerators = tl.zeros([GROUP_TILE, DIM_TILE], tl.float32) + new_value.to(tl.float32)[None, :]
    position = prefix_length + length
    for start in range(tl.maximum(position - window_size + 1, 0), position, KEY_TILE):
        positions = start + tl.arange(0, KEY_TILE)
        is_visible = positions < position
        columns = tl.maximum(positions - prefix_length, 0)
        block_ids = tl.load(blocks + columns // BLOCK_SIZE, is_visible, 0)
        row_slots = prefix_length + block_ids * BLOCK_SIZE + columns % BLOCK_SIZE
        slots = tl.where(positions < prefix_length, positions, row_slots).to(tl.int64)
        offsets = (slots[:, None] * KV_HEAD_COUNT + kv_head) * HEAD_DIM + dims[None, :]
        is_loaded = is_visible[:, None] & is_dim[None, :]
        keys = tl.load(key_pool + offsets, is_loaded, 0.0)
        values = tl.load(value_pool + offsets, is_loaded, 0.0)
        logits = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        logits = tl.where(is_visible[None, :], logits, float("-inf"))
        new_max_logits = tl.maximum(max_logits, tl.max(logits, 1))
        weights = tl.exp(logits - new_max_logits[:, None])
        decay = tl.exp(max_logits - new_max_logits)
        denominators = denominators * decay + tl.sum(weights, 1)
        numerators = numerators * decay[:, None]
        numerators += tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        max_logits = new_max_logits
    output_offsets = (row * KV_HEAD_COUNT * GROUP_SIZE + heads[:, None]) * HEAD_DIM + dims[None, :]
    tl.store(output + output_offsets, numerators / denominators[:, None], is_query)


def compute_paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pools: tuple[Tensor, Tensor],
    lengths: Tensor,
    block_table: Tensor,
    block_size: int,
    prefix_length: int,
    window_size: int,
) -> Tensor:
    """Store `key` and `value` [kv_heads, rows, head_dim] in `pools`, and return [rows, heads, head_dim].

    A pool is [slots, kv_heads, head_dim]: the prefix's slots, and then blocks of `block_size` slots.
    `lengths` [rows] excludes the prefix and the new token, and has the row stride of `block_table`.
    """
    query, key, value = (
        tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (query, key, value)
    )
    head_count, row_count, head_dim = query.shape
    kv_head_count = len(key)
    group_size = head_count // kv_head_count
    output = query.new_empty(row_count, head_count, head_dim)
    _attend_to_pages[row_count, kv_head_count](
        query, key, value, output, *pools, lengths, block_table,
        *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
        block_table.stride(0), prefix_length, min(window_size, 2**31 - 1),
        KV_HEAD_COUNT=kv_head_count, GROUP_SIZE=group_size, HEAD_DIM=head_dim, BLOCK_SIZE=block_size,
        GROUP_TILE=max(MIN_DOT_SIZE, triton.next_power_of_2(group_size)),
        DIM_TILE=max(MIN_DOT_SIZE, triton.next_power_of_2(head_dim)),
        KEY_TILE=64 if head_dim * query.itemsize <= 256 else 16,
    )  # fmt: skip
    return output
