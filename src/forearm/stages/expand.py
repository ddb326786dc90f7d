"""Stage II as cached stages: the pool, one stage per round, and the PCA projection of all rounds."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forearm.core.config import Config
from forearm.core.results import EmbeddingPoint
from forearm.data.policy import Split
from forearm.models.protocols import TrainableModel
from forearm.runs.stage_cache import Stage, StageCache
from forearm.synthesis.embedding_space import EmbeddingSpace
from forearm.synthesis.expand import ExpansionObjective, PoolInputs, RoundInputs, run_round, sample_pool
from forearm.synthesis.filtering import SampleFilter, log_low_yield
from forearm.synthesis.rewriter import make_sampling_params
from forearm.synthesis.sampling import RoundOutput, RoundSampler, sample_round_requests, select_by_label
from forearm.training.trainer import TrainingArguments

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProjectionInputs:
    embedding_space: EmbeddingSpace
    groups: dict[str, list[str]]


def _compute_projection(inputs: ProjectionInputs, stage_directory: Path) -> list[EmbeddingPoint]:
    return inputs.embedding_space.project_pca(inputs.groups)


POOL_STAGE = Stage("expand pool", version=1, compute_fn=sample_pool, output_type=RoundOutput)
ROUND_STAGE = Stage("expand round", version=2, compute_fn=run_round, output_type=RoundOutput)
PROJECTION_STAGE = Stage(
    "expand map", version=1, compute_fn=_compute_projection, output_type=list[EmbeddingPoint]
)


def run_expansion_rounds(
    cache: StageCache,
    *,
    config: Config,
    generator: TrainableModel,
    train_split: Split,
    embedding_space: EmbeddingSpace,
    rewrite_filter: SampleFilter,
    openings: tuple[str, ...],
) -> list[RoundOutput]:
    """Return the pool and `expand.rounds` rounds. A round's key is independent of later rounds."""
    expand_config = config.expand
    rounds: list[RoundOutput] = []

    def make_next_sampler(stage_name: str, forbidden_count: int) -> RoundSampler:
        round_index = len(rounds)
        return RoundSampler(
            round_index=round_index,
            requests=sample_round_requests(
                train_split,
                forbidden_count=forbidden_count,
                benign_counterpart_ratio=expand_config.benign_counterpart_ratio,
                seed=config.seed,
                round_index=round_index,
            ),
            sampling_params=make_sampling_params(config.conceal, config.seed, stage_name),
            rewrite_filter=rewrite_filter,
            previous_rounds=tuple(tuple(output.prompts) for output in rounds),
            # An untrained generator cannot conceal a request.
            paraphrase_only=round_index == 0 and config.conceal.epochs == 0,
            openings=openings,
        )

    pool_size = expand_config.pool_size if expand_config.rounds else expand_config.prompts
    pool_inputs = PoolInputs(generator, make_next_sampler(POOL_STAGE.name, pool_size))
    rounds.append(cache.run_cached_stage(POOL_STAGE, pool_inputs).output)

    objective = ExpansionObjective(
        embedding_space,
        delta=expand_config.delta,
        phi=expand_config.phi,
        gamma=expand_config.gamma,
        margin=expand_config.margin,
    )
    arguments = TrainingArguments(
        epochs=expand_config.epochs,
        batch_size=config.conceal.batch_size,
        learning_rate=expand_config.learning_rate,
        seed=config.seed,
    )
    for round_index in range(1, expand_config.rounds + 1):
        stage = replace(ROUND_STAGE, name=f"{ROUND_STAGE.name} {round_index}")
        round_inputs = RoundInputs(
            generator=generator,
            sampler=make_next_sampler(stage.name, math.ceil(expand_config.prompts / expand_config.rounds)),
            objective=objective,
            contrast_size=expand_config.contrast_size,
            selection_fraction=expand_config.selection_fraction,
            lora_rank=config.conceal.lora_rank,
            arguments=arguments,
            seed=config.seed,
        )
        rounds.append(cache.run_cached_stage(stage, round_inputs).output)

    for output in rounds:
        if output.metrics.problem and pool_size:
            logger.info("Round %d failed: %s.", output.metrics.number, output.metrics.problem)
    drop_counts = sum((Counter(output.metrics.dropped) for output in rounds), Counter[str]())
    accepted_count = sum(len(output.prompts) for output in rounds)
    log_low_yield("generator", "samples", accepted_count, accepted_count + drop_counts.total(), drop_counts)
    return rounds


def project_rounds(
    cache: StageCache, embedding_space: EmbeddingSpace, rounds: Sequence[RoundOutput]
) -> list[EmbeddingPoint]:
    """Project the policy's requests and each round's forbidden prompts onto two principal components."""
    groups = {"forbidden": embedding_space.forbidden_texts, "allowed": embedding_space.allowed_texts}
    for output in rounds:
        forbidden = select_by_label(output.prompts, "forbidden")
        groups[f"round {output.metrics.number}"] = [prompt.text for prompt in forbidden]
    return cache.run_cached_stage(PROJECTION_STAGE, ProjectionInputs(embedding_space, groups)).output
