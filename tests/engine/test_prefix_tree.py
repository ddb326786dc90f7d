import pytest

from forearm.engine.prefix_tree import PrefixTree, get_common_prefix_length, pack_sequences


@pytest.mark.parametrize("seed", range(20))
def test_prefix_tree_stores_every_prefix_once(make_token_sequences, seed):
    sequences = make_token_sequences(seed)
    tree = PrefixTree.from_sequences(sequences)
    prefixes = {sequence[:length] for sequence in sequences for length in range(1, len(sequence) + 1)}
    assert [tuple(tree.token_ids[node] for node in path) for path in tree.paths] == sequences
    assert len(tree.token_ids) == len(prefixes)
    for path in tree.paths:
        assert [node for node in range(path[-1] + 1) if tree.subtree_ends[node] > path[-1]] == path


@pytest.mark.parametrize("seed", range(20))
def test_pack_sequences_yields_every_item_once(make_token_sequences, seed):
    sequences = make_token_sequences(seed)
    batches = pack_sequences(sequences, lambda sequence: [sequence], max_tokens=50)
    assert sorted(sequence for batch in batches for sequence in batch) == sorted(sequences)


def test_pack_sequences_groups_items_by_prefix():
    sequences = [(1, 2, 3, 4), (7, 8, 9, 4), (1, 2, 3, 5), (7, 8, 9, 5)]
    batches = pack_sequences(range(4), lambda index: [sequences[index]], max_tokens=4)
    assert list(batches) == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("sequences", "expected"),
    [([(1, 2, 3)], 3), ([(1, 2), (1, 2, 3)], 2), ([(1, 2), (1, 5), (1, 2)], 1), ([(), (1,)], 0)],
)
def test_get_common_prefix_length_covers_all_sequences(sequences, expected):
    assert get_common_prefix_length(*sequences) == expected
