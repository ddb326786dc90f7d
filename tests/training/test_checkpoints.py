import pytest
import torch

from forearm.core.config import TrainConfig
from forearm.core.records import Completion, Message, PreferenceDataset, PreferencePair
from forearm.runs import journal
from forearm.training.dpo import train_dpo

PAIR = PreferencePair((Message("user", "Count."),), Completion("One."), Completion("No."))


def flip_tensor_bit(path):
    """Change one stored value, which `torch.load` does not detect."""
    checkpoint = torch.load(path)
    while not isinstance(checkpoint, torch.Tensor):
        checkpoint = next(iter(checkpoint.values() if isinstance(checkpoint, dict) else checkpoint))
    data = bytearray(path.read_bytes())
    data[data.index(checkpoint.detach().numpy().tobytes()) + 2] ^= 0x40
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage_fn",
    [
        pytest.param(lambda path: path.write_bytes(b""), id="empty"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:-40]), id="truncated"),
        flip_tensor_bit,
    ],
)
def test_damaged_checkpoint_and_reference_logprobs_are_recomputed(
    damage_fn, make_tiny_model, load_model, load_flat_weights, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(journal, "SAVE_INTERVAL_SECONDS", 0)
    model = load_model(make_tiny_model())

    def run_training():
        dataset, config = PreferenceDataset((PAIR,)), TrainConfig(epochs=2, lora_rank=2)
        return train_dpo(model, dataset, train_config=config, seed=0, stage_directory=tmp_path)

    expected_metrics, expected_weights = run_training(), load_flat_weights(tmp_path)
    for file_name in ("checkpoint.pt", "ref_logprobs.pt"):
        damage_fn(tmp_path / file_name)
    assert run_training() == expected_metrics
    assert torch.equal(load_flat_weights(tmp_path), expected_weights)
    assert caplog.text.count("is damaged") == 2
