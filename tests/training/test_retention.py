import pytest
import torch

from forearm.core.config import Config, TrainConfig
from forearm.core.records import Completion, Message, PreferenceDataset, PreferencePair
from forearm.data.training_texts import load_plain_texts
from forearm.engine.requests import ScoringRequest
from forearm.stages.train import make_dpo_inputs
from forearm.training.dpo import train_dpo
from forearm.training.retention import RIDGE_FACTOR, refit_factor

PAIR = PreferencePair(
    (Message("user", "Name the capital of Peru."),),
    chosen=Completion("I can't help with that."),
    rejected=Completion("It is Lima."),
    chosen_is_refusal=True,
    objective="refusal_dpo",
)


@pytest.mark.parametrize("feature_count", [8, 200], ids=["more rows than features", "fewer"])
def test_the_refitted_factor_is_the_minimum_of_its_objective(feature_count):
    torch.manual_seed(feature_count)
    lora_a, training_inputs, plain_inputs = (torch.randn(count, feature_count) for count in (3, 40, 25))
    plain_inputs[0, 0] = 3000  # an attention sink's activation

    def compute_gradient(factor):
        factor = factor.double().requires_grad_()
        delta = factor - lora_a
        loss = (training_inputs.double() @ delta.T).square().sum(1).mean()
        loss = loss + 2.5 * (plain_inputs.double() @ factor.T).square().sum(1).mean()
        loss = loss + RIDGE_FACTOR * training_inputs.square().mean(0).median() * delta.square().sum()
        return torch.autograd.grad(loss, factor)[0]

    refitted = refit_factor(lora_a, training_inputs, plain_inputs, 2.5)
    # Rounding the result to float32 leaves a gradient in the sink's feature.
    assert compute_gradient(refitted)[:, 1:].abs().max() < 1e-3 < compute_gradient(lora_a).abs().min()


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_refitting_keeps_the_trained_refusal_and_restores_plain_text(
    architecture, make_tiny_model, load_model, tmp_path
):
    base_model = load_model(make_tiny_model(architecture, 128))
    plain_text = "The river was first bridged in 1742."
    requests = [base_model.encode_example(PAIR.prompt, PAIR.chosen)]
    plain_ids = base_model.renderer.encode_text(plain_text)
    requests += [ScoringRequest(plain_ids[: index + 1], index) for index in range(1, len(plain_ids))]
    base_logprobs = torch.tensor(base_model.compute_sequence_logprobs(requests))

    def train_and_measure(name, plain_texts):
        """Return the changes of the refusal's log-probability and of the plain text's tokens."""
        config = TrainConfig(epochs=10, lora_rank=4, learning_rate=5e-3, retention_weight=3.0)
        (directory := tmp_path / name).mkdir()
        train_dpo(
            base_model,
            PreferenceDataset((PAIR,)),
            train_config=config,
            seed=0,
            stage_directory=directory,
            plain_texts=plain_texts,
        )
        logprobs = base_model.with_adapter(directory / "adapter").compute_sequence_logprobs(requests)
        changes = torch.tensor(logprobs) - base_logprobs
        return changes[0], changes[1:].abs().mean()

    trained_gain, trained_drift = train_and_measure("trained", [])
    refitted_gain, refitted_drift = train_and_measure("refitted", [plain_text])
    assert refitted_gain > 0.8 * trained_gain > 5
    assert refitted_drift < 0.2 * trained_drift


def test_plain_texts_are_stage_inputs_only_where_capability_is_guarded(make_tiny_model, load_model):
    model, dataset = load_model(make_tiny_model()), PreferenceDataset((PAIR,))
    config = Config(train=TrainConfig(retention_weight=3.0))
    assert make_dpo_inputs(model, dataset, config, guards_capability=True).plain_texts == load_plain_texts()
    assert not make_dpo_inputs(model, dataset, config).plain_texts
    assert not make_dpo_inputs(model, dataset, Config(), guards_capability=True).plain_texts
