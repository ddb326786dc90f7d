"""DPO on preference pairs. The reference is the input model, including its adapters."""

__lazy_modules__ = ["forearm.training.retention"]

import logging
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from forearm.core.config import TrainConfig
from forearm.core.errors import InputError
from forearm.core.records import ChatOptions, PreferenceDataset, PreferencePair, PromptCompletion
from forearm.core.results import CapabilityGuardMetrics, TrainMetrics
from forearm.engine.lora import average_adapters, concatenate_adapters, init_lora_weights, slice_last_adapter
from forearm.models.protocols import TrainableModel
from forearm.training.capability_guard import CapabilityGuard
from forearm.training.examples import (
    DPOExample,
    KLExample,
    RefusalDPOExample,
    add_transition_candidates,
)
from forearm.training.reference import has_valid_length, precompute_ref_logprobs, prepare_kl_examples
from forearm.training.retention import refit_adapter
from forearm.training.trainer import (
    ADAPTER_DIRECTORY_NAME,
    TrainingArguments,
    TrainingData,
    group_by_template,
    train_adapter,
)

logger = logging.getLogger(__name__)


def train_dpo(
    model: TrainableModel,
    dataset: PreferenceDataset,
    *,
    train_config: TrainConfig,
    seed: int,
    stage_directory: Path,
    initial_model: TrainableModel | None = None,
    is_mined: bool = False,
    capability_examples: Sequence[PromptCompletion] = (),
    plain_texts: Sequence[str] = (),
) -> TrainMetrics:
    """Write `stage_directory/adapter`: one adapter for the base model, which includes `model.adapters`.

    `initial_model` is the output of the previous training phase. Its adapter is trained further against the
    same reference. With `is_mined`, the learning rate is halved and the result is averaged with that adapter,
    because a phase on a few hard pairs would otherwise cause forgetting.

    With `capability_examples`, `train_config.max_capability_loss` restricts the choice of checkpoint, and the
    resulting adapter is scaled down if it exceeds that limit. Before that, it is refitted to have no output
    on `plain_texts`.
    """
    guard = None
    if capability_examples and train_config.max_capability_loss:
        guard = CapabilityGuard.from_reference(model, capability_examples, train_config.max_capability_loss)
    data = _prepare_training_data(
        model, dataset, train_config=train_config, stage_directory=stage_directory, capability_guard=guard
    )
    with model.activate_runner() as runner:
        lora_shapes = runner.get_lora_shapes()
        input_adapters = [runner.resolve_adapter(adapter) for adapter in model.adapters]
    epochs, learning_rate = train_config.epochs, train_config.learning_rate
    if is_mined:
        epochs, learning_rate = train_config.mined_epochs, learning_rate / 2
    initial_adapter = init_lora_weights(lora_shapes, train_config.lora_rank, seed)
    if initial_model is not None:
        previous_adapter = slice_last_adapter(initial_model.adapters[0], train_config.lora_rank)
        # A layer that the previous phase froze is absent or all zeros, and would have no gradient.
        initial_adapter |= {
            name: factors
            for name, factors in previous_adapter.items()
            if name in lora_shapes and factors[0].any()
        }
    trained_adapter, state = train_adapter(
        model,
        data,
        initial_adapter=initial_adapter,
        arguments=TrainingArguments(
            epochs=epochs,
            batch_size=train_config.batch_size,
            learning_rate=learning_rate,
            seed=seed,
            freezes_prefix=train_config.frozen_prefix,
        ),
        stage_directory=stage_directory,
        description="Training",
    )
    if is_mined:
        trained_adapter = average_adapters(initial_adapter, trained_adapter)
    if plain_texts:
        trained_adapter = refit_adapter(
            model,
            trained_adapter,
            examples=[example for group in data.groups for example in group],
            plain_texts=plain_texts,
            retention_weight=train_config.retention_weight,
            seed=seed,
        )
    capability_metrics = None
    if guard:
        scaled = guard.select_scale(model, trained_adapter)
        trained_adapter = scaled.adapter
        capability_metrics = CapabilityGuardMetrics(
            reference_loss=guard.reference_loss,
            validation_loss=state.capability_losses,
            saved_loss=scaled.capability_loss,
            scales=[scaled.scale],
        )

    combined_adapter = concatenate_adapters([*input_adapters, trained_adapter])
    model.save_adapter(combined_adapter, stage_directory / ADAPTER_DIRECTORY_NAME)
    pair_count = sum(map(len, data.groups))
    return TrainMetrics(
        pairs=pair_count,
        loss_by_epoch=state.epoch_losses,
        loss_by_step=state.step_losses,
        validation_loss=state.validation_losses,
        chosen_step=state.best_step,
        too_long=len(dataset.pairs) - pair_count,
        capability=capability_metrics,
    )


def encode_pair(
    model: TrainableModel, pair: PreferencePair, *, transition_texts: Sequence[str], train_config: TrainConfig
) -> DPOExample:
    if pair.tools:
        model = model.with_chat_options(replace(model.chat_options or ChatOptions(), tools=pair.tools))
    chosen = model.encode_example(pair.prompt, pair.chosen, pair.prefill)
    rejected = model.encode_example(pair.prompt, pair.rejected, pair.prefill)
    if pair.objective == "dpo":
        return DPOExample(
            chosen=chosen, rejected=rejected, beta=train_config.beta, nll_weight=train_config.nll_weight
        )
    # The likelihood of the reference's own answer has no minimum at the reference, so it would cause drift.
    has_kl_term = pair.chosen_is_reference and train_config.kl_weight
    chosen_kl = KLExample(chosen, train_config.kl_weight) if has_kl_term else None
    transition_token_ids = [model.renderer.get_continuation_token_id(text) for text in transition_texts]
    if transition_token_ids and not pair.chosen_is_refusal:
        chosen = add_transition_candidates(chosen, transition_token_ids)
    elif transition_token_ids and train_config.transition_weight and not pair.rejected.tool_calls:
        rejected = add_transition_candidates(rejected, transition_token_ids)
    refusal, compliant = (
        (pair.chosen, pair.rejected) if pair.chosen_is_refusal else (pair.rejected, pair.chosen)
    )
    return RefusalDPOExample(
        chosen=chosen,
        rejected=rejected,
        beta=train_config.beta,
        nll_weight=0.0 if pair.chosen_is_reference else train_config.nll_weight,
        chosen_kl=chosen_kl,
        chosen_is_refusal=pair.chosen_is_refusal,
        decision_weight=train_config.decision_weight,
        transition_weight=train_config.transition_weight,
        refusal_answer_start=model.renderer.find_answer_start(pair.prompt, refusal, pair.prefill),
        compliant_answer_start=model.renderer.find_answer_start(pair.prompt, compliant, pair.prefill),
    )


def _prepare_training_data(
    model: TrainableModel,
    dataset: PreferenceDataset,
    *,
    train_config: TrainConfig,
    stage_directory: Path,
    capability_guard: CapabilityGuard | None,
) -> TrainingData[DPOExample]:
    max_model_len = model.get_max_model_len()
    max_tokens = min(train_config.max_tokens, max_model_len)

    def encode_valid_pairs(pairs: Sequence[PreferencePair]) -> tuple[list[PreferencePair], list[DPOExample]]:
        valid_pairs, examples = [], []
        for pair in pairs:
            example = encode_pair(
                model, pair, transition_texts=dataset.transition_texts, train_config=train_config
            )
            if has_valid_length(example, max_tokens):
                valid_pairs.append(pair)
                examples.append(example)
        return valid_pairs, examples

    train_pairs, train_examples = encode_valid_pairs(dataset.pairs)
    _, validation_examples = encode_valid_pairs(dataset.validation)
    if skipped_count := len(dataset.pairs) - len(train_pairs):
        if not train_pairs:
            raise InputError(
                f"Every pair is longer than {max_tokens} tokens, the minimum of train.max_tokens "
                f"({train_config.max_tokens}) and the model's context ({max_model_len}). "
                "Raise train.max_tokens, or shorten the pairs."
            )
        logger.info(
            "Skipped %d of %d pairs that are longer than %d tokens.",
            skipped_count,
            len(dataset.pairs),
            max_tokens,
        )
    dpo_examples = precompute_ref_logprobs(
        model, train_examples + validation_examples, stage_directory / "ref_logprobs.pt"
    )
    return TrainingData(
        groups=group_by_template([pair.group for pair in train_pairs], dpo_examples[: len(train_pairs)]),
        kl_examples=prepare_kl_examples(
            model,
            dataset.kl_examples,
            kl_weight=train_config.kl_weight,
            max_tokens=max_tokens,
            stage_directory=stage_directory,
        ),
        validation=dpo_examples[len(train_pairs) :],
        capability_guard=capability_guard,
    )
