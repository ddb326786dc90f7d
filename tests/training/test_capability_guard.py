import math
from statistics import fmean

import pytest
import torch

from forearm.core.config import TrainConfig
from forearm.core.errors import ForearmError
from forearm.core.overrides import resolve_config
from forearm.core.records import Completion, Message, PreferenceDataset, PreferencePair, PromptCompletion
from forearm.runs import journal
from forearm.runs.stage_cache import StageCache
from forearm.stages.train import make_dpo_inputs, run_dpo_stage
from forearm.training import trainer
from forearm.training.dpo import train_dpo
from forearm.training.micro_batching import forward_backward
from forearm.training.trainer import TrainerState

PAIR = PreferencePair((Message("user", "Count."),), Completion("One."), Completion("No."))
EXAMPLE = PromptCompletion(PAIR.prompt, PAIR.rejected)
"""Its loss increases with every step on `PAIR`."""


@pytest.fixture(scope="module")
def model(make_tiny_model, load_model):
    return load_model(make_tiny_model())


@pytest.fixture
def run_training(model, tmp_path):
    def train_on_pair(name, max_increase, *, validation=(PAIR,), initial_model=None):
        (tmp_path / name).mkdir(exist_ok=True)
        return train_dpo(
            model,
            PreferenceDataset((PAIR,), validation=validation),
            train_config=TrainConfig(
                epochs=4, lora_rank=4, learning_rate=2e-3, nll_weight=0, max_capability_loss=max_increase
            ),
            seed=0,
            stage_directory=tmp_path / name,
            initial_model=initial_model,
            capability_examples=[EXAMPLE],
        )

    return train_on_pair


def compute_saved_loss(model, directory):
    request = model.encode_example(EXAMPLE.prompt, EXAMPLE.completion)
    return -model.with_adapter(directory / "adapter").compute_mean_logprobs([request])[0]


def test_best_step_ignores_ineligible_steps_unless_all_are():
    losses = {10: [3.0], 20: [1.0], 30: [0.5]}
    assert TrainerState(validation_example_losses=losses, ineligible_steps=[30]).best_step == 20
    assert TrainerState(validation_example_losses=losses, ineligible_steps=[10, 20, 30]).best_step == 30


def test_ineligible_checkpoint_is_not_chosen_even_after_resuming(
    model, run_training, load_flat_weights, tmp_path, monkeypatch
):
    unlimited = run_training("unlimited", 100)
    losses = unlimited.capability.validation_loss
    max_increase = fmean([losses[2], losses[3]]) - unlimited.capability.reference_loss
    metrics = run_training("limited", max_increase)
    assert (unlimited.chosen_step, metrics.chosen_step, metrics.capability.scales) == (4, 2, [1.0])
    assert compute_saved_loss(model, tmp_path / "limited") == pytest.approx(losses[2], abs=1e-4)

    loss_factors = iter([1, 1, 1, math.nan, 1])
    monkeypatch.setattr(journal, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(
        trainer,
        "forward_backward",
        lambda *arguments, **options: [next(loss_factors) * forward_backward(*arguments, **options)[0]],
    )
    with pytest.raises(ForearmError, match="step 4"):
        run_training("resumed", max_increase)
    assert run_training("resumed", max_increase) == metrics
    assert torch.equal(load_flat_weights(tmp_path / "resumed"), load_flat_weights(tmp_path / "limited"))


@pytest.mark.parametrize("is_mined_phase", [False, True])
def test_saved_adapter_has_the_first_eligible_scale(model, run_training, tmp_path, is_mined_phase):
    options = {"validation": ()}
    if is_mined_phase:
        assert run_training("first", 0).capability is None
        options["initial_model"] = model.with_adapter(tmp_path / "first" / "adapter")
    unlimited = run_training("unlimited", 100, **options).capability
    max_increase = 0.63 * (unlimited.saved_loss - unlimited.reference_loss)
    capability = run_training("limited", max_increase, **options).capability
    assert capability.scales == [0.5]
    assert compute_saved_loss(model, tmp_path / "limited") == pytest.approx(capability.saved_loss, abs=1e-4)
    assert capability.saved_loss <= capability.reference_loss + max_increase


def test_stage_warns_of_scaling_even_if_it_is_cached(model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("forearm.stages.train.load_capability_examples", lambda _: (EXAMPLE,))
    config = resolve_config(overrides={"train.max_capability_loss": 1e-6, "train.likelihood": 0})
    inputs = make_dpo_inputs(model, PreferenceDataset((PAIR,)), config, guards_capability=True)
    for _ in range(2):
        caplog.clear()
        assert run_dpo_stage(StageCache(tmp_path), inputs).output.capability.scales == [0.25]
        assert "train.max_capability_loss=1e-06" in caplog.text
        assert "still exceeds" in caplog.text


@pytest.mark.parametrize(("recipe", "guards_capability"), [("paper", True), ("default", False)])
def test_paper_recipe_and_train_command_have_no_guard(model, recipe, guards_capability):
    config = resolve_config(overrides={"recipe": recipe})
    inputs = make_dpo_inputs(model, PreferenceDataset((PAIR,)), config, guards_capability=guards_capability)
    assert not inputs.capability_examples
