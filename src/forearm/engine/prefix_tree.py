"""Token sequences as a prefix tree, which stores every shared prefix once."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import Self

from forearm.engine.requests import TokenIds

OPEN_SUBTREE_END = 2**31
"""The subtree end of a node that is an ancestor of all later nodes."""

MIN_CACHED_PREFIX_TOKENS = 128
"""A shorter prefix costs less to recompute in every micro-batch than its own forward pass does."""


def get_common_prefix_length(*sequences: TokenIds) -> int:
    # The lexicographic extremes have the same common prefix as the whole set.
    first, last = min(sequences), max(sequences)
    indices = range(min(len(first), len(last)))
    return bisect_left(indices, True, key=lambda index: first[: index + 1] != last[: index + 1])


@dataclass(frozen=True)
class PrefixTree:
    """Nodes in depth-first order: node i is in the subtree of node j if `j <= i < subtree_ends[j]`."""

    token_ids: list[int]
    depths: list[int]
    subtree_ends: list[int]
    paths: list[list[int]]
    """The node indices of every input sequence, in input order."""

    @classmethod
    def from_sequences(cls, sequences: Sequence[TokenIds]) -> Self:
        tree = cls(token_ids=[], depths=[], subtree_ends=[], paths=[[] for _ in sequences])
        path: list[int] = []
        previous_sequence: TokenIds = ()
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            first_new_node = len(tree.token_ids)
            prefix_length = get_common_prefix_length(previous_sequence, sequence)
            for node in path[prefix_length:]:
                tree.subtree_ends[node] = first_new_node
            tree.token_ids.extend(sequence[prefix_length:])
            tree.depths.extend(range(prefix_length, len(sequence)))
            tree.subtree_ends.extend([OPEN_SUBTREE_END] * (len(sequence) - prefix_length))
            path = [*path[:prefix_length], *range(first_new_node, len(tree.token_ids))]
            tree.paths[index] = path
            previous_sequence = sequence
        return tree


def find_majority_prefix(sequences: Iterable[TokenIds]) -> TokenIds:
    """Return the longest prefix of over half of `sequences`, such as a system prompt, if it is long."""
    ordered = sorted(sequences)
    # A majority with a common prefix is a contiguous range of the sorted sequences.
    prefixes = [
        first[: get_common_prefix_length(first, last)]
        for first, last in zip(ordered, ordered[max(1, len(ordered) // 2) :], strict=False)
    ]
    prefix = max(prefixes, key=len, default=())
    return prefix if len(prefix) >= MIN_CACHED_PREFIX_TOKENS else ()


def pack_sequences[T](
    items: Sequence[T], get_sequences: Callable[[T], Sequence[TokenIds]], max_tokens: int
) -> Iterator[list[T]]:
    """Group `items` by prefix into micro-batches whose trees have about `max_tokens` nodes.

    A micro-batch can exceed `max_tokens` by the prefix that its last item has in common with the previous
    item, because a split there would compute that prefix twice. An item is never split.
    """
    keyed_items = sorted(((sorted(get_sequences(item)), item) for item in items), key=itemgetter(0))
    batch: list[T] = []
    node_count = 0
    previous_sequence: TokenIds = ()
    for sequences, item in keyed_items:
        prefix_length = get_common_prefix_length(previous_sequence, sequences[0])
        item_node_count = count_nodes(sequences)
        if batch and node_count + item_node_count - prefix_length > max_tokens + prefix_length:
            yield batch
            batch = []
            node_count = item_node_count
        else:
            node_count += item_node_count - prefix_length
        batch.append(item)
        previous_sequence = sequences[-1]
    if batch:
        yield batch


def count_nodes(sequences: Iterable[TokenIds]) -> int:
    """Return the size of the prefix tree of `sequences`."""
    return sum(
        len(sequence) - get_common_prefix_length(previous_sequence, sequence)
        for previous_sequence, sequence in pairwise([(), *sorted(sequences)])
    )
