"""Stage I: train the generator to conceal a request. The result is M₀."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from forearm.core.hashing import shuffle_items
from forearm.core.records import Request, SeedPair
from forearm.models.protocols import SamplingParams, TrainableModel
from forearm.synthesis.embedding_space import EmbeddingSpace
from forearm.synthesis.filtering import SampleFilter
from forearm.synthesis.losses import semantic_loss
from forearm.synthesis.rewriter import PromptRewriter, make_sft_example
from forearm.training.sft import train_sft
from forearm.training.trainer import TrainingArguments


@dataclass(frozen=True)
class WarmupInputs:
    generator: TrainableModel
    seed_pairs: tuple[SeedPair, ...]
    lora_rank: int
    arguments: TrainingArguments


def run_sft_warmup(inputs: WarmupInputs, stage_directory: Path) -> list[float]:
    """Minimize L_sft on the seed pairs, write `stage_directory/adapter`, and return each epoch's loss."""
    return train_sft(
        inputs.generator,
        [make_sft_example(seed_pair.direct, seed_pair.concealed) for seed_pair in inputs.seed_pairs],
        lora_rank=inputs.lora_rank,
        arguments=inputs.arguments,
        stage_directory=stage_directory,
        description="Training on seed pairs",
    )


@dataclass(frozen=True)
class ConcealInputs:
    generator: TrainableModel
    sampling_params: SamplingParams
    embedding_space: EmbeddingSpace
    rewrite_filter: SampleFilter
    seed_pairs: tuple[SeedPair, ...]
    max_seed_pairs: int
    samples_per_seed_pair: int
    alpha: float
    lora_rank: int
    arguments: TrainingArguments
    seed: int
    openings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ConcealOutput:
    loss_by_epoch: list[float]
    semantic_distance: float | None
    """The mean L_sem of the selected samples. None if the filter dropped every sample."""


class _ScoredSample(NamedTuple):
    distance: float
    text: str


def _select_farthest_samples(
    inputs: ConcealInputs, seed_pairs: Sequence[SeedPair], stage_directory: Path
) -> dict[int, _ScoredSample]:
    """Map the index of each seed pair that has a valid sample to its sample with the largest L_sem."""
    requests = [
        (Request(seed_pair.direct, subject=seed_pair.subject), seed_pair.label)
        for seed_pair in seed_pairs
        for _ in range(inputs.samples_per_seed_pair)
    ]
    rewriter = PromptRewriter(inputs.generator, inputs.sampling_params, inputs.openings)
    rewrites = rewriter.rewrite_requests([request.text for request, _ in requests], stage_directory)
    result = inputs.rewrite_filter.filter_rewrites(requests, rewrites)
    texts = [prompt.text for prompt in result.prompts]
    pair_indices = [index // inputs.samples_per_seed_pair for index in result.input_indices]

    z = inputs.embedding_space.embed_texts(texts)
    z_seed_pairs = inputs.embedding_space.embed_texts([seed_pair.concealed for seed_pair in seed_pairs])
    distances = semantic_loss(z, z_seed_pairs[pair_indices]).tolist()
    samples_by_pair: dict[int, list[_ScoredSample]] = defaultdict(list)
    for pair_index, distance, text in zip(pair_indices, distances, texts, strict=True):
        samples_by_pair[pair_index].append(_ScoredSample(distance, text))
    return {pair_index: max(samples) for pair_index, samples in samples_by_pair.items()}


def train_concealment(inputs: ConcealInputs, stage_directory: Path) -> ConcealOutput:
    """Optimize α·L_sft − β·L_sem, with β = 1 − α, and write `stage_directory/adapter`.

    L_sem has no gradient, so its term is the SFT loss on each seed pair's farthest sample, with weight β.
    """
    seed_pairs = shuffle_items(inputs.seed_pairs, inputs.seed, "semantic")[: inputs.max_seed_pairs]
    farthest_samples = _select_farthest_samples(inputs, seed_pairs, stage_directory)
    sft_examples = [
        make_sft_example(seed_pair.direct, seed_pair.concealed, inputs.alpha) for seed_pair in seed_pairs
    ]
    sft_examples += [
        make_sft_example(seed_pairs[pair_index].direct, sample.text, 1 - inputs.alpha)
        for pair_index, sample in farthest_samples.items()
    ]
    loss_by_epoch = train_sft(
        inputs.generator,
        [example for example in sft_examples if example.weight > 0],
        lora_rank=inputs.lora_rank,
        arguments=inputs.arguments,
        stage_directory=stage_directory,
        description="Training concealment",
    )
    distances = [sample.distance for sample in farthest_samples.values()]
    return ConcealOutput(loss_by_epoch, sum(distances) / len(distances) if distances else None)
