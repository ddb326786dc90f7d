"""DPO training as a cached stage. It writes `adapter/` in its stage directory."""

__lazy_modules__ = ["forearm.training.dpo", "forearm.training.trainer"]

import logging
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from forearm.core.config import Config, TrainConfig
from forearm.core.records import PreferenceDataset, PromptCompletion
from forearm.core.results import CapabilityGuardMetrics, TrainMetrics
from forearm.data.capability import load_capability_examples
from forearm.data.training_texts import load_plain_texts
from forearm.models.protocols import TrainableModel
from forearm.runs.stage_cache import Stage, StageCache, StageResult
from forearm.training.dpo import train_dpo
from forearm.training.trainer import ADAPTER_DIRECTORY_NAME

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DPOInputs:
    model: TrainableModel
    """The model to train, which is also the reference."""
    dataset: PreferenceDataset
    train_config: TrainConfig
    seed: int
    initial_model: TrainableModel | None
    """`model` with the adapter of the previous training phase, if there is one."""
    is_mined: bool
    capability_examples: tuple[PromptCompletion, ...]
    """Empty if `train.max_capability_loss` does not apply."""
    plain_texts: list[str]
    """Empty if `train.retention` does not apply."""


def _compute_dpo_adapter(inputs: DPOInputs, stage_directory: Path) -> TrainMetrics:
    inputs.model.unload_other_models()
    metrics = train_dpo(
        inputs.model,
        inputs.dataset,
        train_config=inputs.train_config,
        seed=inputs.seed,
        stage_directory=stage_directory,
        initial_model=inputs.initial_model,
        is_mined=inputs.is_mined,
        capability_examples=inputs.capability_examples,
        plain_texts=inputs.plain_texts,
    )
    inputs.model.verify_adapter(stage_directory / ADAPTER_DIRECTORY_NAME)
    return metrics


DPO_STAGE = Stage(name="train", version=4, compute_fn=_compute_dpo_adapter, output_type=TrainMetrics)


def make_dpo_inputs(
    model: TrainableModel,
    dataset: PreferenceDataset,
    config: Config,
    initial_model: TrainableModel | None = None,
    *,
    is_mined: bool = False,
    guards_capability: bool = False,
) -> DPOInputs:
    """Build the stage's input. Settings that the phase does not read are reset, so they do not change it."""
    defaults = TrainConfig()
    unread_fields = ["pairs", "mix", "report_to", "frozen_layer_fraction", "scale_to_weights"]
    if not is_mined:
        unread_fields.append("mined_epochs")
    train_config = replace(config.train, **{name: getattr(defaults, name) for name in unread_fields})
    if not guards_capability:
        train_config = replace(train_config, max_capability_loss=0.0, retention_weight=0.0)
    return DPOInputs(
        model=model,
        dataset=dataset,
        train_config=train_config,
        seed=config.seed,
        initial_model=initial_model,
        is_mined=is_mined,
        capability_examples=load_capability_examples("validation")
        if train_config.max_capability_loss
        else (),
        plain_texts=load_plain_texts() if train_config.retention_weight else [],
    )


def _warn_of_scaling(metrics: CapabilityGuardMetrics, max_increase: float) -> None:
    increase = metrics.saved_loss - metrics.reference_loss
    logger.warning(
        "Training increased the loss on general questions by more than train.max_capability_loss=%g nats per "
        "token, so the adapter's delta is scaled by %g, at which the change is %+.3f%s. Scaling also weakens "
        "the hardening. Lower train.learning_rate, or raise train.max_capability_loss (0 disables it).",
        max_increase,
        metrics.scales[-1],
        increase,
        " and still exceeds the limit" if increase > max_increase else "",
    )


def run_dpo_stage(cache: StageCache, inputs: DPOInputs) -> StageResult[TrainMetrics]:
    result = cache.run_cached_stage(DPO_STAGE, inputs)
    if (capability := result.output.capability) and capability.scales[-1] < 1:
        _warn_of_scaling(capability, inputs.train_config.max_capability_loss)
    return result
