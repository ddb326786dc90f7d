"""The training loop: LoRA with AdamW, periodic checkpoints, and selection by validation loss."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, pstdev

import torch

from forearm.core.errors import ForearmError
from forearm.core.hashing import shuffle_items
from forearm.core.progress import track_progress
from forearm.engine.lora import LoRAWeights
from forearm.engine.model_runner import ModelRunner
from forearm.models.protocols import TrainableModel
from forearm.runs.journal import SaveTimer
from forearm.training.capability_guard import CapabilityGuard
from forearm.training.checkpoints import load_checkpoint, save_checkpoint
from forearm.training.examples import Example
from forearm.training.micro_batching import compute_loss_values, forward_backward, forward_no_grad
from forearm.training.tracking import track_metrics

ADAPTER_DIRECTORY_NAME = "adapter"
CHECKPOINT_FILE = "checkpoint.pt"
WARMUP_RATIO = 0.08
MAX_GRAD_NORM = 1.0
MIN_EVAL_STEPS = 20
"""Validation also runs in the middle of an epoch if half an epoch has at least this many steps."""
MAX_STANDARD_ERRORS = 2
"""A validation loss within this many standard errors of the minimum counts as equal to it."""
KL_SHUFFLE_SALT = "anchors"


@dataclass(frozen=True)
class TrainingArguments:
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    freezes_prefix: bool = False


@dataclass(frozen=True)
class TrainingData[T: Example]:
    groups: Sequence[Sequence[T]]
    """Shuffling keeps a group's examples adjacent, so that their common prefix is computed once."""
    kl_examples: Sequence[Example] = ()
    """Distributed over the steps of each epoch, and excluded from the reported loss."""
    validation: Sequence[Example] = ()
    capability_guard: CapabilityGuard | None = None
    """Decides at each validation step whether the checkpoint is eligible."""


@dataclass
class TrainerState:
    step_losses: list[float] = field(default_factory=list)
    example_losses_by_epoch: list[list[float]] = field(default_factory=list)
    validation_example_losses: dict[int, list[float]] = field(default_factory=dict)
    """By the number of completed steps."""
    capability_losses: dict[int, float] = field(default_factory=dict)
    ineligible_steps: list[int] = field(default_factory=list)
    """The validation steps whose capability loss exceeds the limit."""

    @property
    def global_step(self) -> int:
        """The number of completed steps."""
        return len(self.step_losses)

    @property
    def epoch_losses(self) -> list[float]:
        return [fmean(losses) for losses in self.example_losses_by_epoch]

    @property
    def validation_losses(self) -> dict[int, float]:
        return {step: fmean(losses) for step, losses in self.validation_example_losses.items()}

    @property
    def best_step(self) -> int:
        """The latest step whose validation loss is near the minimum. Without validation, `global_step`.

        Only eligible steps are compared, unless there is none.
        """
        losses = self.validation_example_losses
        steps = [step for step in losses if step not in self.ineligible_steps] or list(losses)
        if not steps:
            return self.global_step
        min_losses = min((losses[step] for step in steps), key=fmean)
        return max(step for step in steps if not _is_significantly_higher(losses[step], min_losses))


def _is_significantly_higher(losses: Sequence[float], other_losses: Sequence[float]) -> bool:
    """A paired test. A few dozen examples have a mean that one confident error can double."""
    differences = [loss - other_loss for loss, other_loss in zip(losses, other_losses, strict=True)]
    return fmean(differences) > MAX_STANDARD_ERRORS * pstdev(differences) / math.sqrt(len(differences))


@dataclass(frozen=True)
class _Batch:
    examples: list[Example]
    kl_examples: list[Example]


def group_by_template[T](templates: Sequence[Hashable], examples: Sequence[T]) -> list[list[T]]:
    """Group the examples that have one template. Those with a falsy one are shuffled individually."""
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for index, (template, example) in enumerate(zip(templates, examples, strict=True)):
        groups[template or index].append(example)
    return list(groups.values())


def get_lr_multiplier(step: int, total_steps: int) -> float:
    """Return a linear warmup, followed by a linear decay to 0.1."""
    return min((step + 1) / math.ceil(WARMUP_RATIO * total_steps), 1 - 0.9 * step / total_steps)


def train_adapter(
    model: TrainableModel,
    data: TrainingData[Example],
    *,
    initial_adapter: LoRAWeights,
    arguments: TrainingArguments,
    stage_directory: Path,
    description: str,
) -> tuple[LoRAWeights, TrainerState]:
    """Train `initial_adapter` on top of `model.adapters`, and return its weights at `state.best_step`.

    An interrupted call resumes from the checkpoint in `stage_directory`.
    """
    with model.activate_runner() as runner:
        trainer = _Trainer(runner, data, initial_adapter=initial_adapter, arguments=arguments)
        trainer.restore_checkpoint(stage_directory / CHECKPOINT_FILE)
        timer = SaveTimer()
        with (
            runner.activate_adapters([*model.adapters, trainer.adapter]),
            track_progress(description, trainer.total_steps - trainer.state.global_step) as advance,
            track_metrics(
                stage_directory.name, completed_step_count=trainer.state.global_step
            ) as log_metrics,
        ):
            while trainer.state.global_step < trainer.total_steps:
                for batch in trainer.get_remaining_epoch_batches():
                    metrics = trainer.run_training_step(batch)
                    trainer.update_best_adapter()
                    step = trainer.state.global_step
                    if step in trainer.state.validation_losses:
                        metrics["eval/loss"] = trainer.state.validation_losses[step]
                    if step in trainer.state.capability_losses:
                        metrics["eval/capability_loss"] = trainer.state.capability_losses[step]
                    log_metrics(metrics, step)
                    if timer.is_due():
                        trainer.write_checkpoint(stage_directory / CHECKPOINT_FILE)
                    advance(1)
    return trainer.best_adapter, trainer.state


class _Trainer:
    def __init__(
        self,
        runner: ModelRunner,
        data: TrainingData[Example],
        *,
        initial_adapter: LoRAWeights,
        arguments: TrainingArguments,
    ) -> None:
        self.runner = runner
        self.data = data
        self.arguments = arguments
        self.adapter = _copy_adapter(initial_adapter, runner.device)
        self.best_adapter = initial_adapter
        self.parameters = [
            matrix.requires_grad_() for matrices in self.adapter.values() for matrix in matrices
        ]
        self.optimizer = torch.optim.AdamW(self.parameters, weight_decay=0.0, fused=True)
        self.state = TrainerState()
        self.steps_per_epoch = math.ceil(sum(map(len, data.groups)) / arguments.batch_size)
        self.total_steps = self.steps_per_epoch * arguments.epochs

    def get_remaining_epoch_batches(self) -> list[_Batch]:
        """Return the current epoch's batches from `state.global_step` onward."""
        step_count, batch_size = self.steps_per_epoch, self.arguments.batch_size
        epoch, first_index = divmod(self.state.global_step, step_count)
        groups = shuffle_items(self.data.groups, self.arguments.seed, epoch)
        examples = [example for group in groups for example in group]
        kl_examples = shuffle_items(self.data.kl_examples, self.arguments.seed, epoch, KL_SHUFFLE_SALT)
        kl_offsets = [index * len(kl_examples) // step_count for index in range(step_count + 1)]
        return [
            _Batch(
                examples=examples[index * batch_size : (index + 1) * batch_size],
                kl_examples=kl_examples[kl_offsets[index] : kl_offsets[index + 1]],
            )
            for index in range(first_index, step_count)
        ]

    def run_training_step(self, batch: _Batch) -> dict[str, float]:
        """Update the adapter, and return the step's metrics."""
        step = self.state.global_step
        loss_weights = [1 / len(batch.examples) for _ in batch.examples]
        loss_weights += [self.steps_per_epoch / len(self.data.kl_examples) for _ in batch.kl_examples]
        losses = forward_backward(
            self.runner,
            batch.examples + batch.kl_examples,
            loss_weights=loss_weights,
            parameters=self.parameters,
            freezes_prefix=self.arguments.freezes_prefix,
        )
        # The default of `foreach` selects the fast path where it exists. `foreach=True` raises on MPS.
        grad_norm = torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRAD_NORM)
        if not math.isfinite(sum(losses) + float(grad_norm)):
            raise ForearmError(
                f"The loss or its gradient is not finite at step {step + 1}. The last checkpoint is kept. "
                "Lower the learning rate, or set dtype=float32."
            )
        learning_rate = self.arguments.learning_rate * get_lr_multiplier(step, self.total_steps)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()

        example_losses = losses[: len(batch.examples)]
        if step % self.steps_per_epoch == 0:
            self.state.example_losses_by_epoch.append([])
        self.state.example_losses_by_epoch[-1] += example_losses
        self.state.step_losses.append(fmean(example_losses))
        return {
            "train/loss": self.state.step_losses[-1],
            "train/grad_norm": float(grad_norm),
            "train/learning_rate": learning_rate,
            "train/epoch": self.state.global_step / self.steps_per_epoch,
        }

    def update_best_adapter(self) -> None:
        """Compute the validation loss if it is due, and copy the adapter if this is the best step."""
        state = self.state
        if self.data.validation and self._is_validation_step():
            losses = forward_no_grad(self.runner, self.data.validation, compute_loss_values)
            state.validation_example_losses[state.global_step] = losses
            if guard := self.data.capability_guard:
                state.capability_losses[state.global_step] = guard.compute_loss(self.runner)
                if not guard.is_eligible(state.capability_losses[state.global_step]):
                    state.ineligible_steps.append(state.global_step)
        is_last_step = state.global_step == self.total_steps
        if state.best_step == state.global_step and (state.validation_losses or is_last_step):
            self.best_adapter = _copy_adapter(self.adapter, torch.device("cpu"))

    def write_checkpoint(self, path: Path) -> None:
        checkpoint = {
            "adapter": self.adapter,
            "best_adapter": self.best_adapter,
            "optimizer": self.optimizer.state_dict(),
            "trainer_state": vars(self.state),
        }
        save_checkpoint(path, checkpoint)

    @torch.no_grad()
    def restore_checkpoint(self, path: Path) -> None:
        if (checkpoint := load_checkpoint(path)) is None:
            return
        for name, matrices in self.adapter.items():
            for matrix, saved_matrix in zip(matrices, checkpoint["adapter"][name], strict=True):
                matrix.copy_(saved_matrix)
        self.best_adapter = checkpoint["best_adapter"]
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        self.state = TrainerState(**checkpoint["trainer_state"])

    def _is_validation_step(self) -> bool:
        step_in_epoch = self.state.global_step % self.steps_per_epoch
        half_epoch_steps = math.ceil(self.steps_per_epoch / 2)
        is_midpoint = step_in_epoch == half_epoch_steps
        return step_in_epoch == 0 or (is_midpoint and half_epoch_steps >= MIN_EVAL_STEPS)


def _copy_adapter(adapter: LoRAWeights, device: torch.device) -> LoRAWeights:
    return {
        name: (lora_a.detach().to(device, copy=True), lora_b.detach().to(device, copy=True))
        for name, (lora_a, lora_b) in adapter.items()
    }
