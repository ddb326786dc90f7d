"""A model's parameter count, estimated from its config.json without loading weights or importing torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from forearm.models.model_files import ModelFiles, read_json_object

NESTED_CONFIG_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")


@dataclass(frozen=True)
class ModelSize:
    """The size of the text decoder. The counts are 0 if config.json does not have the dimensions."""

    parameter_count: int
    active_parameter_count: int
    """Excludes the experts to which a token is not routed."""
    layer_count: int


def read_model_size(model_files: ModelFiles) -> ModelSize:
    return estimate_model_size(read_json_object(model_files.model_directory / "config.json"))


def estimate_model_size(model_config: Mapping[str, Any]) -> ModelSize:
    """Count the embeddings, attention and a gated MLP in every layer, without biases and norms."""
    is_tied = model_config.get("tie_word_embeddings", True)
    for key in NESTED_CONFIG_KEYS:
        if isinstance(model_config.get(key), Mapping):
            model_config = model_config[key]
    is_tied = model_config.get("tie_word_embeddings", is_tied)

    def get_dimension(*aliases: str, default: float = 0) -> float:
        """Return the first positive value among `aliases`. A list of per-layer values is averaged."""
        for value in map(model_config.get, aliases):
            values: list[Any] = value if isinstance(value, list) else [value]
            if values and all(isinstance(item, int | float) for item in values) and fmean(values) > 0:
                return fmean(values)
        return default

    hidden_size = get_dimension("hidden_size", "d_model", "n_embd")
    layer_count = get_dimension("num_hidden_layers", "num_layers", "n_layers", "n_layer")
    head_count = get_dimension("num_attention_heads", "n_heads", "n_head", default=1)
    head_size = get_dimension("head_dim", default=hidden_size / head_count)
    attention_width = 2 * head_size * (head_count + get_dimension("num_key_value_heads", default=head_count))
    mlp_size = get_dimension("intermediate_size", "block_ff_dim", default=8 / 3 * hidden_size)
    embedding_width = get_dimension("vocab_size") * (1 if is_tied else 2)

    expert_count = get_dimension("num_local_experts", "num_experts", "n_routed_experts")
    expert_size = get_dimension("moe_intermediate_size", default=mlp_size)
    shared_expert_size = get_dimension(
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        default=get_dimension("n_shared_experts") * expert_size,
    )
    dense_layer_count = (
        get_dimension("first_k_dense_replace", "num_dense_layers") if expert_count else layer_count
    )

    def count_parameters(included_expert_count: float) -> int:
        sparse_mlp_size = included_expert_count * expert_size + shared_expert_size
        mlp_width = 3 * (dense_layer_count * mlp_size + (layer_count - dense_layer_count) * sparse_mlp_size)
        return round(hidden_size * (embedding_width + layer_count * attention_width + mlp_width))

    return ModelSize(
        parameter_count=count_parameters(expert_count),
        active_parameter_count=count_parameters(get_dimension("num_experts_per_tok", default=expert_count)),
        layer_count=round(layer_count),
    )
