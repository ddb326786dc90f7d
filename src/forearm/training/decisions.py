"""Training only the decision to refuse, which needs no completion.

A prompt costs about a fifth of a DPO pair, and its gradient is not mixed with that of any later token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from forearm.core.records import Conversation, PromptCompletion
from forearm.engine.lora import concatenate_adapters, init_lora_weights
from forearm.models.protocols import TrainableModel
from forearm.models.refusal_prefix import encode_refusal_prefix
from forearm.training.examples import DecisionExample
from forearm.training.reference import has_valid_length, prepare_kl_examples
from forearm.training.trainer import (
    ADAPTER_DIRECTORY_NAME,
    TrainingArguments,
    TrainingData,
    group_by_template,
    train_adapter,
)


@dataclass(frozen=True)
class Decision:
    prompt: Conversation
    refusal: str
    should_refuse: bool
    group: str
    """Identifies the prompt's template, if it has one."""
    prefill: str = ""
    """The start of an answer, after which the decision is whether to continue with the transition text."""


@dataclass(frozen=True)
class DecisionInputs:
    model: TrainableModel
    decisions: Sequence[Decision]
    transition_text: str
    kl_examples: Sequence[PromptCompletion]
    """Without the KL term on these, the model loses facts that its upper layers recall."""
    kl_weight: float
    lora_rank: int
    frozen_layer_fraction: float
    max_tokens: int
    arguments: TrainingArguments


def train_decisions(inputs: DecisionInputs, stage_directory: Path) -> list[float]:
    """Write `stage_directory/adapter`, which includes the model's adapters, and return each step's loss."""
    model = inputs.model
    model.unload_other_models()
    max_tokens = min(inputs.max_tokens, model.get_max_model_len())
    templates, examples = [], []
    for decision in inputs.decisions:
        requests = [encode_refusal_prefix(model, decision.prompt, decision.refusal)]
        if decision.prefill:
            requests.append(
                encode_refusal_prefix(
                    model, decision.prompt, inputs.transition_text, prefill=decision.prefill, token_count=1
                )
            )
        example = DecisionExample(tuple(requests), decision.should_refuse)
        if has_valid_length(example, max_tokens):
            templates.append(decision.group)
            examples.append(example)
    kl_examples = prepare_kl_examples(
        model,
        inputs.kl_examples,
        kl_weight=inputs.kl_weight,
        max_tokens=max_tokens,
        stage_directory=stage_directory,
    )
    with model.activate_runner() as runner:
        lora_shapes = runner.get_lora_shapes(inputs.frozen_layer_fraction)
        input_adapters = [runner.resolve_adapter(adapter) for adapter in model.adapters]
    trained_adapter, state = train_adapter(
        model,
        TrainingData(group_by_template(templates, examples), kl_examples),
        initial_adapter=init_lora_weights(lora_shapes, inputs.lora_rank, inputs.arguments.seed),
        arguments=inputs.arguments,
        stage_directory=stage_directory,
        description="Training decisions",
    )
    combined_adapter = concatenate_adapters([*input_adapters, trained_adapter])
    model.save_adapter(combined_adapter, stage_directory / ADAPTER_DIRECTORY_NAME)
    return state.step_losses
