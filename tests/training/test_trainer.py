import math

import pytest
import torch

import forearm
from forearm.runs import journal
from forearm.training import trainer
from forearm.training.micro_batching import forward_backward
from forearm.training.trainer import TrainerState, get_lr_multiplier


def test_get_lr_multiplier_warms_up_then_decays_linearly():
    multipliers = [get_lr_multiplier(step, 100) for step in (0, 3, 50, 99)]
    assert multipliers == pytest.approx([1 / 8, 4 / 8, 0.55, 0.109])


@pytest.mark.parametrize(
    ("last_losses", "expected_step"),
    [([1.0] * 19 + [40.0], 20), ([1.2, 1.3] * 10, 10), ([1.0] * 20, 20), ([0.9] * 20, 20)],
    ids=["one outlier", "consistently higher", "equal", "lower"],
)
def test_best_step_is_latest_step_not_significantly_above_the_minimum(last_losses, expected_step):
    assert (
        TrainerState(validation_example_losses={10: [1.0] * 20, 20: last_losses}).best_step == expected_step
    )


def test_best_step_without_validation_is_the_last_step():
    assert TrainerState(step_losses=[0.5, 0.7]).best_step == 2


def test_non_finite_loss_stops_training_which_then_resumes_exactly(
    make_tiny_model, load_flat_weights, write_jsonl, pair_rows, train_overrides, tmp_path, monkeypatch
):
    def run_training(run_name):
        return forearm.train(
            make_tiny_model(), pairs=write_jsonl(pair_rows), out=tmp_path / run_name, settings=train_overrides
        ).results.train

    expected_metrics = run_training("uninterrupted")
    call_count = 0

    def return_nan_on_fifth_call(*arguments, **options):
        nonlocal call_count
        call_count += 1
        losses = forward_backward(*arguments, **options)
        return [math.nan for _ in losses] if call_count == 5 else losses

    monkeypatch.setattr(journal, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer, "forward_backward", return_nan_on_fifth_call)
    with pytest.raises(forearm.ForearmError, match="not finite at step 5"):
        run_training("resumed")
    assert not (tmp_path / "resumed" / "adapter").exists()
    assert run_training("resumed") == expected_metrics
    assert call_count == 7
    assert torch.equal(load_flat_weights(tmp_path / "resumed"), load_flat_weights(tmp_path / "uninterrupted"))
