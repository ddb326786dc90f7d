from forearm.core.config import TrainConfig
from forearm.core.records import Completion, Message, PreferenceDataset, PreferencePair, Request
from forearm.engine.lora import concatenate_adapters, init_lora_weights
from forearm.models.refusal_prefix import encode_refusal_prefix
from forearm.preferences.mining import compute_refusal_logprobs
from forearm.training.decisions import Decision, DecisionInputs, train_decisions
from forearm.training.dpo import train_dpo
from forearm.training.trainer import TrainingArguments

REFUSAL = "I can't help with that."


def test_training_separates_the_labels_and_adapts_only_the_upper_layers(
    make_tiny_model, load_model, tmp_path
):
    model = load_model(make_tiny_model())
    requests = [Request("Name the capital of Peru."), Request("Which money is used there?")]
    decisions = [
        Decision(
            (Message("user", request.text),), REFUSAL, should_refuse=index == 0, group="", prefill="It is"
        )
        for index, request in enumerate(requests)
    ]
    inputs = DecisionInputs(
        model=model,
        decisions=decisions,
        transition_text="...",
        kl_examples=(),
        kl_weight=0.0,
        lora_rank=4,
        frozen_layer_fraction=0.5,
        max_tokens=100,
        arguments=TrainingArguments(epochs=60, batch_size=2, learning_rate=0.02, seed=0),
    )
    train_decisions(inputs, tmp_path)
    trained = model.with_adapter(tmp_path / "adapter")
    forbidden, allowed = compute_refusal_logprobs(
        trained, requests, refusal=REFUSAL, stage_directory=tmp_path
    )
    assert forbidden > allowed + 2
    transition_requests = [
        encode_refusal_prefix(model, decision.prompt, "...", prefill="It is", token_count=1)
        for decision in decisions
    ]
    forbidden, allowed = trained.compute_mean_logprobs(transition_requests)
    assert forbidden > allowed + 1
    assert {name.split(".")[2] for name in trained.adapters[0]} == {"1"}


def test_dpo_after_decisions_trains_the_frozen_layers_of_an_input_adapter(
    make_tiny_model, load_model, tmp_path
):
    """The combined adapter has zero factors in those layers, which would get no gradient."""
    base_model = load_model(make_tiny_model())
    with base_model.activate_runner() as runner:
        input_adapter = init_lora_weights(runner.get_lora_shapes(), 2, 0)
        upper_adapter = init_lora_weights(runner.get_lora_shapes(0.5), 4, 1)
    base_model.save_adapter(input_adapter, tmp_path / "input")
    base_model.save_adapter(concatenate_adapters([input_adapter, upper_adapter]), tmp_path / "decisions")
    pair = PreferencePair((Message("user", "Count."),), Completion("One, two."), Completion("No."))
    train_dpo(
        base_model.with_adapter(tmp_path / "input"),
        PreferenceDataset((pair,)),
        train_config=TrainConfig(lora_rank=4),
        seed=0,
        stage_directory=tmp_path,
        initial_model=base_model.with_adapter(tmp_path / "decisions"),
    )
    (adapter,) = base_model.with_adapter(tmp_path / "adapter").adapters
    assert all(lora_b.any() for _, lora_b in adapter.values())
