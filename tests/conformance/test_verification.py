import weakref

import pytest

import forearm
from forearm.engine.lora_linear import LoRALinear
from forearm.models import adapter_files, verification


@pytest.fixture
def run_training(make_tiny_model, write_jsonl, pair_rows, tmp_path):
    overrides = {"dtype": "float32", "train.learning_rate": 0.01}
    return lambda: forearm.train(
        make_tiny_model(), pairs=write_jsonl(pair_rows), out=tmp_path / "run", settings=overrides
    )


def test_run_fails_if_peft_skips_tensors(run_training, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_files, "_get_target_modules", lambda _: ["q_proj"])
    with pytest.raises(forearm.ForearmError, match=r"failed verification.*match no layer"):
        run_training()
    assert not (tmp_path / "run" / "adapter").exists()


def test_run_fails_if_engine_logits_differ(run_training, monkeypatch):
    forward = LoRALinear.forward
    monkeypatch.setattr(
        LoRALinear,
        "forward",
        lambda layer, inputs: forward(layer, inputs) * (1.1 if layer.lora_factors else 1),
    )
    with pytest.raises(forearm.ForearmError, match="logits differ"):
        run_training()


def test_engine_weights_are_freed_before_reloading(run_training, monkeypatch):
    layers, live_layer_counts = weakref.WeakSet(), []
    initialize_layer, load_weights = LoRALinear.__init__, verification.load_weights

    def record_layer(layer, *arguments, **options):
        initialize_layer(layer, *arguments, **options)
        layers.add(layer)

    def count_and_load(*arguments, **options):
        live_layer_counts.append(len(layers))
        return load_weights(*arguments, **options)

    monkeypatch.setattr(LoRALinear, "__init__", record_layer)
    monkeypatch.setattr(verification, "load_weights", count_and_load)
    run_training()
    assert live_layer_counts == [0]
