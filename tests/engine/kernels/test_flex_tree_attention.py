from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from forearm.engine.attention import PrefixKVCache, TreeAttention
from forearm.engine.hardware import CUDA_KERNELS_VARIABLE
from forearm.engine.kernels import flex_tree_attention
from forearm.engine.kernels.flex_tree_attention import BLOCK_SIZE, build_block_mask, compute_flex_attention
from forearm.engine.prefix_tree import OPEN_SUBTREE_END, PrefixTree


@pytest.mark.parametrize(("prefix_length", "window_size"), [(0, 2**31), (150, 2**31), (3, 20)])
def test_block_mask_shows_exactly_the_ancestors(make_token_sequences, prefix_length, window_size):
    tree = PrefixTree.from_sequences(make_token_sequences(0, count=24))
    depths = torch.cat([torch.arange(prefix_length), torch.tensor(tree.depths) + prefix_length])
    subtree_ends = torch.tensor([OPEN_SUBTREE_END] * prefix_length + tree.subtree_ends) + prefix_length
    expected = torch.zeros(len(tree.depths), len(depths), dtype=torch.bool)
    for path in tree.paths:
        keys = [*range(prefix_length), *(node + prefix_length for node in path)]
        for depth, node in enumerate(path):
            expected[node, keys[: prefix_length + depth + 1][-window_size:]] = True

    block_mask = build_block_mask(
        depths, subtree_ends, prefix_length=prefix_length, window_size=window_size, device=torch.device("cpu")
    )
    queries, keys = torch.arange(len(tree.depths))[:, None], torch.arange(len(depths))
    is_block_computed = block_mask.to_dense()[0, 0].bool()
    actual = block_mask.mask_mod(0, 0, queries, keys)
    assert torch.equal(actual & is_block_computed[queries // BLOCK_SIZE, keys // BLOCK_SIZE], expected)
    assert not is_block_computed.tril().equal(torch.ones_like(is_block_computed).tril())


@pytest.mark.parametrize("defect", [None, "output", "gradient", "error"])
def test_self_test_selects_kernel_only_if_it_matches_fallback(monkeypatch, defect):
    kernel_calls = []

    def compute_plain(query, key, value):
        return ((query @ key.mT).softmax(-1) @ value).transpose(0, 1)

    def compute_kernel(query, key, value, _block_mask):
        kernel_calls.append(query)
        if defect == "error":
            raise RuntimeError("no compiler")
        key = key.detach() + 0 * key if defect == "gradient" else key
        output = compute_plain(*(tensor.transpose(0, 1) for tensor in (query, key, value)))
        return 2 * output if defect == "output" else output

    monkeypatch.setattr(flex_tree_attention, "_get_compiled_attention", lambda: compute_kernel)
    monkeypatch.setattr(flex_tree_attention, "_is_variant_usable", {})
    inputs = torch.randn(3, 2, 9, 4, requires_grad=True)
    compute_fn = partial(compute_flex_attention, block_mask=None, fallback=compute_plain)
    actual = checkpoint(compute_fn, *inputs, use_reentrant=False)
    expected = compute_plain(*inputs)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), inputs) for output in (actual, expected)))
    assert len(kernel_calls) == (1 if defect else 3)  # the self-test, the forward pass and its recomputation


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
def test_flex_attention_matches_blockwise_attention(make_token_sequences, monkeypatch):
    monkeypatch.setattr(flex_tree_attention, "_is_variant_usable", {})
    for seed, window_size in enumerate([2**31, 20]):
        tree = PrefixTree.from_sequences(make_token_sequences(seed, count=30))
        with torch.device("cuda"):
            prefix = PrefixKVCache(37, {0: tuple(torch.randn(2, 2, 37, 32))})
            inputs = [torch.randn(count, len(tree.depths), 32, requires_grad=True) for count in (6, 2, 2)]
        results = []
        for is_enabled in "01":
            monkeypatch.setenv(CUDA_KERNELS_VARIABLE, is_enabled)
            backend = TreeAttention(tree, prefix, device=torch.device("cuda"))
            output = backend.compute_attention(*inputs, layer_index=0, window_size=window_size)
            results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
        torch.testing.assert_close(*results, atol=5e-3, rtol=5e-3)
    assert list(flex_tree_attention._is_variant_usable.values()) == [True]
