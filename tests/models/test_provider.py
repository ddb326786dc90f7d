import subprocess
import sys

import pytest

from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.records import Message
from forearm.models.generation import generate_completions
from forearm.models.protocols import GenerationRequest, SamplingParams
from forearm.models.provider import ModelProvider

REQUESTS = [
    GenerationRequest((Message("user", f"Count to {count}."),), SamplingParams(max_tokens=1 + count % 3))
    for count in range(10)
]


def get_runner(model):
    with model.activate_runner() as runner:
        return runner


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports require Python 3.15")
def test_resolve_model_imports_no_heavy_module(make_tiny_model):
    script = (
        "import sys\n"
        "from forearm.core.config import Config\n"
        "from forearm.models.provider import ModelProvider\n"
        "provider = ModelProvider(Config())\n"
        "provider.resolve_model(sys.argv[1])\n"
        "assert provider.get_batch_sizes() == provider.get_usage() == {}\n"
        "print(sorted({'torch', 'transformers', 'openai', 'huggingface_hub'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, make_tiny_model()], text=True) == "[]\n"


def test_provider_requires_bitsandbytes_for_4_bits(monkeypatch):
    monkeypatch.setattr("forearm.models.provider.find_spec", lambda _: None)
    with pytest.raises(InputError, match="requires bitsandbytes"):
        ModelProvider(Config(auxiliary_model_bits=4))


def test_auxiliary_model_is_quantized_unless_it_shares_the_target_weights(make_tiny_model):
    # The AVX-512 kernel of bitsandbytes requires rows of 64 weights.
    auxiliary_name, other_name = make_tiny_model("llama", 64), make_tiny_model("qwen2")
    weight_bytes = {}
    for target_name in (auxiliary_name, other_name):
        provider = ModelProvider(Config(model=target_name, auxiliary_model_bits=4, dtype="float32"))
        provider.resolve_model(target_name)
        provider.resolve_model(auxiliary_name)
        model = provider.get_native_model(auxiliary_name)
        assert len(generate_completions(model, REQUESTS)) == len(REQUESTS)
        weight_bytes[target_name] = get_runner(model).layers[0].mlp.up_proj.weight.nbytes
    assert weight_bytes[auxiliary_name] == 8 * weight_bytes[other_name]


def test_unload_other_models_keeps_only_the_shared_runner(make_tiny_model):
    provider = ModelProvider(Config(dtype="float32"))
    names = make_tiny_model(), make_tiny_model("qwen2")
    for name in names:
        provider.resolve_model(name)
    model, other_model = map(provider.get_native_model, names)
    runner, other_runner = get_runner(model), get_runner(other_model)
    other_runner.limits.max_num_seqs = 3
    assert provider.get_batch_sizes()["rows"] == 3

    model.unload_other_models()
    assert provider.get_batch_sizes() == runner.limits.get_stored_sizes()
    assert get_runner(provider.get_native_model(names[0])) is runner
    assert get_runner(other_model) is not other_runner
