import torch

from forearm.engine.lora import average_adapters, concatenate_adapters, init_lora_weights, slice_last_adapter

SHAPES = {"q_proj": (6, 4), "v_proj": (6, 2)}


def make_adapter(shapes, rank, seed):
    rng = torch.Generator().manual_seed(seed)
    return {
        name: (lora_a, lora_b.normal_(generator=rng))
        for name, (lora_a, lora_b) in init_lora_weights(shapes, rank, seed).items()
    }


def compute_deltas(adapter):
    return {name: lora_b @ lora_a for name, (lora_a, lora_b) in adapter.items()}


def test_init_lora_weights_is_seeded_and_has_zero_delta():
    adapter = init_lora_weights(SHAPES, rank=3, seed=0)
    torch.testing.assert_close(adapter, init_lora_weights(SHAPES, rank=3, seed=0))
    assert not torch.equal(adapter["q_proj"][0], init_lora_weights(SHAPES, rank=3, seed=1)["q_proj"][0])
    expected = {"q_proj": torch.zeros(4, 6), "v_proj": torch.zeros(2, 6)}
    torch.testing.assert_close(compute_deltas(adapter), expected)


def test_concatenate_adapters_sums_deltas_and_slice_last_adapter_inverts_it():
    first = make_adapter({"q_proj": SHAPES["q_proj"]}, rank=2, seed=0)
    last = make_adapter(SHAPES, rank=3, seed=1)
    expected = compute_deltas(last)
    expected["q_proj"] += compute_deltas(first)["q_proj"]

    concatenated = concatenate_adapters([first, last])
    torch.testing.assert_close(compute_deltas(concatenated), expected)
    torch.testing.assert_close(slice_last_adapter(concatenated, rank=3), last)


def test_average_adapters_averages_both_factors():
    def make_constant_adapter(a_value, b_value):
        return {"q_proj": (torch.full((2, 6), a_value), torch.full((4, 2), b_value))}

    actual = average_adapters(make_constant_adapter(1.0, 2.0), make_constant_adapter(3.0, 8.0))
    torch.testing.assert_close(actual, make_constant_adapter(2.0, 5.0))
