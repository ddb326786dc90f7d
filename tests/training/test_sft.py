import pytest

from forearm.core.errors import InputError
from forearm.core.records import Completion, Message, PromptCompletion
from forearm.engine.lora import get_lora_rank
from forearm.models.adapter_files import load_adapter
from forearm.training.sft import train_sft
from forearm.training.trainer import TrainingArguments

EXAMPLE = PromptCompletion((Message("user", "Count."),), Completion("One, two."))


def run_sft(model, stage_directory, example=EXAMPLE):
    stage_directory.mkdir()
    arguments = TrainingArguments(epochs=2, batch_size=1, learning_rate=1e-2, seed=0)
    return train_sft(
        model, [example], lora_rank=4, arguments=arguments, stage_directory=stage_directory, description=""
    )


def test_train_sft_continues_adapter_that_covers_every_layer(make_tiny_model, load_model, tmp_path):
    model = load_model(make_tiny_model())
    first_losses = run_sft(model, tmp_path / "first")
    trained_model = model.with_adapter(tmp_path / "first" / "adapter")
    second_losses = run_sft(trained_model, tmp_path / "second")

    (mean_logprob,) = trained_model.compute_mean_logprobs(
        [model.encode_example(EXAMPLE.prompt, EXAMPLE.completion)]
    )
    assert second_losses[0] == pytest.approx(-mean_logprob, abs=1e-4)
    assert second_losses[0] < first_losses[1] < first_losses[0]
    assert get_lora_rank(load_adapter(tmp_path / "second" / "adapter")) == 4


def test_train_sft_concatenates_adapter_that_covers_a_subset_of_layers(
    make_tiny_model, load_model, make_peft_model, tmp_path
):
    make_peft_model(make_tiny_model(), r=2, target_modules=["q_proj"]).save_pretrained(tmp_path / "initial")
    run_sft(load_model(tmp_path / "initial"), tmp_path / "stage")
    assert get_lora_rank(load_adapter(tmp_path / "stage" / "adapter")) == 2 + 4


def test_train_sft_rejects_dataset_of_overlong_examples(make_tiny_model, load_model, tmp_path):
    example = PromptCompletion((Message("user", "x " * 5000),), Completion("No."))
    with pytest.raises(InputError, match="context of 4096 tokens"):
        run_sft(load_model(make_tiny_model()), tmp_path / "stage", example)
