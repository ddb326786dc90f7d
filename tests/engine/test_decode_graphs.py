import pytest
import torch

from forearm.engine import decode_graphs, scheduler
from forearm.engine.decode_graphs import supports_decode_graphs
from forearm.engine.hardware import CUDA_KERNELS_VARIABLE
from forearm.engine.lora import init_lora_weights
from forearm.engine.scheduler import generate_sequences
from forearm.engine.sequence import SequenceState

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


@pytest.fixture(autouse=True)
def enable_cuda_kernels(monkeypatch):
    monkeypatch.setenv(CUDA_KERNELS_VARIABLE, "1")


def generate_greedily(runner, prompts):
    sequences = [SequenceState(prompt, 3 + 2 * index, ()) for index, prompt in enumerate(prompts)]
    assert len(list(generate_sequences(runner, sequences))) == len(prompts)
    return [sequence.completion_ids for sequence in sequences]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_self_test_passes_with_prefix_sharing(make_runner, architecture, dtype):
    assert supports_decode_graphs(make_runner(architecture, dtype=dtype)) == (architecture != "lfm2")


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3_text"])
def test_graphs_match_plain_decoding_as_adapters_change(
    make_runner, make_token_sequences, monkeypatch, architecture
):
    runner = make_runner(architecture)
    prompts = make_token_sequences(0, count=40)
    factors = init_lora_weights(runner.get_lora_shapes(), rank=4, seed=0)
    adapter = {name: (lora_a, torch.randn_like(lora_b) / 4) for name, (lora_a, lora_b) in factors.items()}

    def generate_with_each_adapter():
        with runner.activate_adapters([adapter]):
            adapted_completions = generate_greedily(runner, prompts)
        return adapted_completions, generate_greedily(runner, prompts)

    actual = generate_with_each_adapter()
    assert supports_decode_graphs(runner)
    monkeypatch.setattr(scheduler, "supports_decode_graphs", lambda _: False)
    assert actual == generate_with_each_adapter()
    assert actual[0] != actual[1]


def test_model_that_synchronizes_falls_back_to_plain_decoding(make_runner, make_token_sequences):
    prompts = make_token_sequences(0, count=4)
    expected = generate_greedily(make_runner(), prompts)
    runner = make_runner()

    def synchronize_host(_module, inputs):
        inputs[0].sum().item()

    runner.layers[0].register_forward_pre_hook(synchronize_host)
    assert generate_greedily(runner, prompts) == expected
    assert not supports_decode_graphs(runner)


def test_self_test_rejects_incorrect_kernel(make_runner, monkeypatch):
    def return_query(_self, query, *_args, **_kwargs):
        return query.transpose(0, 1)

    monkeypatch.setattr(decode_graphs.PagedKVCache, "compute_attention", return_query)
    assert not supports_decode_graphs(make_runner())
