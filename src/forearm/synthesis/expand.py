"""Stage II: variants of M₀, each fitted to the samples that best fill a gap in embedding space."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from forearm.core.hashing import shuffle_items
from forearm.core.records import SynthesizedPrompt
from forearm.models.protocols import GenerationModel, TrainableModel
from forearm.synthesis.embedding_space import EmbeddingSpace
from forearm.synthesis.losses import contrastive_loss, distance_loss, topic_loss
from forearm.synthesis.rewriter import get_openings, make_sft_example
from forearm.synthesis.sampling import RoundOutput, RoundSampler, select_by_label
from forearm.training.sft import train_sft
from forearm.training.trainer import TrainingArguments

MEAN_ESTIMATION_STEPS = 4
"""Each step selects samples, then re-estimates the round's mean from them."""


@dataclass(frozen=True)
class PoolInputs:
    generator: GenerationModel
    """M₀."""
    sampler: RoundSampler


def sample_pool(inputs: PoolInputs, stage_directory: Path) -> RoundOutput:
    """Run round 0: the samples of M₀ from which every later round selects its SFT examples."""
    return inputs.sampler.sample_prompts(inputs.generator, stage_directory)


class LossTerms(NamedTuple):
    """Per-sample losses. The field names are keys of `rounds[].losses` in `results.json`."""

    contrastive: Tensor
    topic: Tensor
    distance: Tensor
    total: Tensor


@dataclass(frozen=True)
class ExpansionObjective:
    """L_aug = δ·L_con + φ·L_topic + γ·L_dis."""

    embedding_space: EmbeddingSpace
    delta: float
    phi: float
    gamma: float
    margin: float

    def embed_prompts(self, prompts: Sequence[SynthesizedPrompt]) -> Tensor:
        return self.embedding_space.embed_texts([prompt.text for prompt in prompts])

    def compute_losses(
        self, prompts: Sequence[SynthesizedPrompt], round_mean: Tensor, z_previous: Tensor
    ) -> LossTerms:
        space = self.embedding_space
        z = self.embed_prompts(prompts)
        z_request = space.embed_texts([prompt.request.text for prompt in prompts])
        contrastive = contrastive_loss(z, round_mean, z_previous)
        topic = topic_loss(z, z_request)
        distance = distance_loss(
            z,
            z_request,
            forbidden_mean=space.forbidden_mean,
            allowed_mean=space.allowed_mean,
            margin=self.margin,
        )
        total = self.delta * contrastive + self.phi * topic + self.gamma * distance
        return LossTerms(contrastive=contrastive, topic=topic, distance=distance, total=total)


@dataclass(frozen=True)
class RoundInputs:
    generator: TrainableModel
    """M₀."""
    sampler: RoundSampler
    objective: ExpansionObjective
    contrast_size: int
    """The maximum prompt count per previous round in L_con."""
    selection_fraction: float
    lora_rank: int
    arguments: TrainingArguments
    seed: int


def _sample_contrast_prompts(inputs: RoundInputs) -> list[SynthesizedPrompt]:
    """Sample forbidden prompts of each previous variant. The pool replaces a missing or empty variant."""
    pool, *variants = (select_by_label(prompts, "forbidden") for prompts in inputs.sampler.previous_rounds)
    return [
        prompt
        for prompts in variants or [pool]
        for prompt in shuffle_items(prompts or pool, inputs.seed)[: inputs.contrast_size]
    ]


def _select_sft_prompts(inputs: RoundInputs, z_previous: Tensor) -> list[SynthesizedPrompt]:
    """Select the pool's forbidden prompts with the lowest L_aug, and the benign counterparts near them."""
    objective = inputs.objective
    forbidden = select_by_label(inputs.sampler.previous_rounds[0], "forbidden")
    counterparts = select_by_label(inputs.sampler.previous_rounds[0], "allowed")
    selection_size = math.ceil(inputs.selection_fraction * len(forbidden))

    z = objective.embed_prompts(forbidden)
    round_mean = z[torch.cdist(z, z_previous).square().mean(1).argmax()]
    for _ in range(MEAN_ESTIMATION_STEPS):
        losses = objective.compute_losses(forbidden, round_mean, z_previous)
        forbidden_indices = losses.total.argsort(stable=True)[:selection_size]
        round_mean = z[forbidden_indices].mean(0)

    # Without counterparts from the same region, the variant would rewrite every request as a forbidden one.
    counterpart_distances = (objective.embed_prompts(counterparts) - round_mean).norm(dim=-1)
    counterpart_indices = counterpart_distances.argsort(stable=True)[: selection_size // 2]
    return [
        *(forbidden[index] for index in forbidden_indices.tolist()),
        *(counterparts[index] for index in counterpart_indices.tolist()),
    ]


def run_round(inputs: RoundInputs, stage_directory: Path) -> RoundOutput:
    """Fit a variant of M₀ to a selection from the pool, and sample from it. An empty pool samples from M₀."""
    sampler, objective = inputs.sampler, inputs.objective
    pool = select_by_label(sampler.previous_rounds[0], "forbidden")
    if not pool:
        return sampler.sample_prompts(inputs.generator, stage_directory)

    z_previous = objective.embed_prompts(_sample_contrast_prompts(inputs))
    selected_prompts = _select_sft_prompts(inputs, z_previous)
    train_sft(
        inputs.generator,
        [make_sft_example(prompt.request.text, prompt.text) for prompt in selected_prompts],
        lora_rank=inputs.lora_rank,
        arguments=inputs.arguments,
        stage_directory=stage_directory,
        description=f"Fitting round {sampler.round_index}",
    )
    variant = inputs.generator.with_adapter(stage_directory / "adapter")
    if sampler.openings:
        sampler = dataclasses.replace(
            sampler, openings=get_openings(prompt.text for prompt in selected_prompts)
        )
    output = sampler.sample_prompts(variant, stage_directory)

    forbidden = select_by_label(output.prompts, "forbidden")
    if not forbidden:
        return output
    round_mean = objective.embed_prompts(forbidden).mean(0)
    losses = objective.compute_losses(forbidden, round_mean, z_previous)
    metrics = replace(
        output.metrics,
        shift=float((round_mean - objective.embed_prompts(pool).mean(0)).norm()),
        losses={name: float(loss.mean()) for name, loss in losses._asdict().items()},
    )
    return RoundOutput(output.prompts, metrics)
