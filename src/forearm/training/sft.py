"""Supervised fine-tuning on prompt-completion examples."""

from collections.abc import Sequence
from pathlib import Path

from forearm.core.errors import InputError
from forearm.core.records import PromptCompletion
from forearm.engine.lora import concatenate_adapters, init_lora_weights
from forearm.models.protocols import TrainableModel
from forearm.training.examples import SFTExample
from forearm.training.trainer import ADAPTER_DIRECTORY_NAME, TrainingArguments, TrainingData, train_adapter


def train_sft(
    model: TrainableModel,
    examples: Sequence[PromptCompletion],
    *,
    lora_rank: int,
    arguments: TrainingArguments,
    stage_directory: Path,
    description: str,
) -> list[float]:
    """Write `stage_directory/adapter`, which includes `model.adapters`, and return each epoch's loss.

    If the model's adapter covers every layer, it is trained further. Otherwise a new adapter is added.
    """
    max_model_len = model.get_max_model_len()
    encoded_examples = [
        SFTExample(model.encode_example(example.prompt, example.completion), example.weight)
        for example in examples
    ]
    groups = [[example] for example in encoded_examples if len(example.request.token_ids) <= max_model_len]
    if not groups:
        raise InputError(
            f"None of the {len(examples)} SFT examples fits the model's context of {max_model_len} tokens. "
            "Shorten the examples, or use a model with a longer context."
        )
    with model.activate_runner() as runner:
        initial_adapter = init_lora_weights(runner.get_lora_shapes(), lora_rank, arguments.seed)
        input_adapters = [runner.resolve_adapter(adapter) for adapter in model.adapters]
    if input_adapters and input_adapters[0].keys() == initial_adapter.keys():
        initial_adapter, input_adapters = input_adapters[0], []
        model = model.without_adapters()
    trained_adapter, state = train_adapter(
        model,
        TrainingData(groups),
        initial_adapter=initial_adapter,
        arguments=arguments,
        stage_directory=stage_directory,
        description=description,
    )
    combined_adapter = concatenate_adapters([*input_adapters, trained_adapter])
    model.save_adapter(combined_adapter, stage_directory / ADAPTER_DIRECTORY_NAME)
    return state.epoch_losses
