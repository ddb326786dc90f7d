import torch

from forearm.engine.layer_inputs import collect_layer_inputs

LAYER_NAME = "model.layers.1.self_attn.q_proj"


def compute_inputs_by_prefix(model, sequences):
    """Return the layer's input at the last token of every proper prefix, from plain transformers."""
    recorded = []
    model.get_submodule(LAYER_NAME).register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0][0]))
    inputs_by_prefix = {}
    for sequence in sequences:
        with torch.no_grad():
            model(torch.tensor([sequence[:-1]]))
        inputs_by_prefix |= {sequence[: index + 1]: row for index, row in enumerate(recorded[-1])}
    return inputs_by_prefix


def test_every_distinct_prefix_has_one_row_that_matches_transformers(
    architecture, make_runner, load_reference_model, make_token_sequences
):
    runner = make_runner(architecture)
    runner.limits.max_num_batched_tokens = 100
    sequences = make_token_sequences(seed=0)
    inputs_by_prefix = compute_inputs_by_prefix(load_reference_model(architecture), sequences)
    expected = torch.stack([row for prefix, row in sorted(inputs_by_prefix.items()) if len(prefix) > 2])

    layer_inputs = collect_layer_inputs(runner, sequences, excluded_ids=(5, 6, 0))

    (names,) = [names for names in layer_inputs if LAYER_NAME in names]
    assert [name.split(".")[-1] for name in names] == ["q_proj", "k_proj", "v_proj"]
    torch.testing.assert_close(layer_inputs[names].float(), expected, rtol=1e-2, atol=1e-3)
    assert sorted(name for names in layer_inputs for name in names) == sorted(runner.get_lora_shapes())


def test_a_retry_after_running_out_of_memory_gives_the_same_rows(
    make_runner, make_token_sequences, raise_oom_above_limit
):
    runner = make_runner()
    sequences = make_token_sequences(seed=1, count=30, max_suffix_length=60)
    expected = collect_layer_inputs(runner, sequences)
    raise_oom_above_limit(runner, 400)
    torch.testing.assert_close(collect_layer_inputs(runner, sequences), expected, rtol=1e-2, atol=1e-3)
