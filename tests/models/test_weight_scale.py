import pytest
import torch
from safetensors.torch import save_file

from forearm.models.model_files import resolve_model
from forearm.models.weight_scale import read_weight_rms


def read_rms(directory, shards):
    (directory / "config.json").write_text("{}")
    for index, tensors in enumerate(shards):
        save_file(tensors, directory / f"model-{index}.safetensors")
    return read_weight_rms(resolve_model(str(directory), requires_chat_template=False))


def test_read_weight_rms_is_the_median_over_the_layer_matrices_of_all_shards(tmp_path):
    shards = [
        {
            f"model.layers.{index}.mlp.weight": torch.full((4, 8), value, dtype=torch.bfloat16),
            f"model.layers.{index}.norm.weight": torch.ones(8),
            f"embedding{index}.weight": torch.ones(4, 8),
        }
        for index, value in enumerate((0.5, -0.25, 0.125))
    ]
    assert read_rms(tmp_path, shards) == pytest.approx(0.25)


def test_read_weight_rms_ignores_quantized_matrices_and_their_scales(tmp_path):
    tensors = {
        "model.layers.0.mlp.weight": torch.ones(32, 1, dtype=torch.uint8),
        "model.layers.0.mlp.weight_scale": torch.ones(2, 2),
    }
    assert read_rms(tmp_path, [tensors]) is None
