import pytest
import torch
import transformers

from forearm.models.model_size import ModelSize, estimate_model_size


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 2}),
        ("qwen3", {"head_dim": 256}),
        ("mixtral", {}),
        ("qwen2_moe", {}),
        ("qwen3_moe", {}),
    ],
)
def test_estimate_model_size_matches_transformers(architecture, options):
    config = transformers.AutoConfig.for_model(architecture, num_hidden_layers=2, **options)
    with torch.device("meta"):
        expected_count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert estimate_model_size(config.to_dict()).parameter_count == pytest.approx(expected_count, rel=0.002)


def test_estimate_model_size_counts_only_routed_experts_as_active():
    size = estimate_model_size(transformers.AutoConfig.for_model("mixtral").to_dict())
    assert (size.parameter_count, size.active_parameter_count) == pytest.approx((46.7e9, 12.9e9), rel=0.01)


def test_estimate_model_size_reads_a_nested_text_config():
    text_config = transformers.AutoConfig.for_model("llama").to_dict()
    nested_config = {"hidden_size": 8, "thinker_config": {"text_config": text_config}}
    assert estimate_model_size(nested_config) == estimate_model_size(text_config)


def test_estimate_model_size_without_dimensions_is_zero():
    assert estimate_model_size({"hidden_size": None, "text_config": None}) == ModelSize(0, 0, 0)
