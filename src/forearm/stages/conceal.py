"""Stage I as cached stages: complete a small policy with the rewriter, then train the generator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from forearm.core.config import Config
from forearm.core.records import Request, RequestLabel, SeedPair, SynthesizedPrompt
from forearm.data.policy import Policy
from forearm.models.protocols import GenerationModel, TrainableModel
from forearm.runs.stage_cache import Stage, StageCache
from forearm.synthesis.conceal import (
    ConcealInputs,
    ConcealOutput,
    WarmupInputs,
    run_sft_warmup,
    train_concealment,
)
from forearm.synthesis.embedding_space import EmbeddingSpace
from forearm.synthesis.filtering import RewriteFilter, SampleFilter
from forearm.synthesis.policy_augmentation import (
    ParaphraseInputs,
    SeedPairInputs,
    generate_paraphrases,
    generate_seed_pairs,
)
from forearm.synthesis.rewriter import PromptRewriter, make_sampling_params
from forearm.synthesis.sampling import select_by_label
from forearm.training.trainer import TrainingArguments

PARAPHRASE_STAGE = Stage(
    "conceal examples", version=1, compute_fn=generate_paraphrases, output_type=list[SynthesizedPrompt]
)
SEED_PAIR_STAGE = Stage(
    "conceal seeds", version=1, compute_fn=generate_seed_pairs, output_type=list[SeedPair]
)
WARMUP_STAGE = Stage("conceal warm-up", version=2, compute_fn=run_sft_warmup, output_type=list[float])
CONCEAL_STAGE = Stage("conceal", version=2, compute_fn=train_concealment, output_type=ConcealOutput)


@dataclass(frozen=True)
class TrainedGenerator:
    model: TrainableModel
    """M₀."""
    loss_by_epoch: list[float]
    semantic_distance: float | None


def augment_policy(
    cache: StageCache,
    *,
    config: Config,
    policy: Policy,
    rewrite_filter: RewriteFilter,
    rewriter: GenerationModel,
) -> Policy:
    """Add requests and seed pairs, up to the minimums `conceal.examples` and `conceal.seeds`."""

    def make_rewriter(stage_name: str) -> PromptRewriter:
        return PromptRewriter(rewriter, make_sampling_params(config.conceal, config.seed, stage_name))

    train, seed_pairs = policy.train, policy.seed_pairs
    if missing_counts := policy.count_missing_examples(config.conceal.min_example_count):
        paraphrase_inputs = ParaphraseInputs(
            rewriter=make_rewriter(PARAPHRASE_STAGE.name),
            rewrite_filter=rewrite_filter,
            requests={label: train.get_requests(label) for label in missing_counts},
            missing_counts=missing_counts,
            seed=config.seed,
        )
        paraphrases = cache.run_cached_stage(PARAPHRASE_STAGE, paraphrase_inputs).output

        def get_added_requests(label: RequestLabel) -> tuple[Request, ...]:
            prompts = select_by_label(paraphrases, label)[: missing_counts.get(label, 0)]
            return tuple(prompt.request.with_text(prompt.text) for prompt in prompts)

        train = replace(
            train,
            forbidden=train.forbidden + get_added_requests("forbidden"),
            allowed=train.allowed + get_added_requests("allowed"),
        )
    if missing_count := policy.count_missing_seed_pairs(config.conceal.required_seed_pair_count):
        seed_pair_inputs = SeedPairInputs(
            rewriter=make_rewriter(SEED_PAIR_STAGE.name),
            rewrite_filter=rewrite_filter,
            forbidden_requests=policy.train.forbidden,
            seed_pairs=policy.seed_pairs,
            missing_count=missing_count,
            seed=config.seed,
        )
        seed_pairs += tuple(cache.run_cached_stage(SEED_PAIR_STAGE, seed_pair_inputs).output)
    return replace(policy, train=train, seed_pairs=seed_pairs)


def train_generator(
    cache: StageCache,
    *,
    config: Config,
    generator: TrainableModel,
    seed_pairs: Sequence[SeedPair],
    embedding_space: EmbeddingSpace,
    rewrite_filter: SampleFilter,
    openings: tuple[str, ...],
) -> TrainedGenerator:
    """Run the SFT warm-up, then one epoch that adds L_sem. With `conceal.epochs=0`, M₀ is `generator`."""
    conceal_config = config.conceal
    if not conceal_config.epochs:
        return TrainedGenerator(generator, loss_by_epoch=[], semantic_distance=None)

    warmup_inputs = WarmupInputs(
        generator=generator,
        seed_pairs=tuple(seed_pairs),
        lora_rank=conceal_config.lora_rank,
        arguments=TrainingArguments(
            epochs=conceal_config.epochs,
            batch_size=conceal_config.batch_size,
            learning_rate=conceal_config.learning_rate,
            seed=config.seed,
        ),
    )
    warmup = cache.run_cached_stage(WARMUP_STAGE, warmup_inputs)
    generator = generator.with_adapter(warmup.directory / "adapter")

    conceal_inputs = ConcealInputs(
        generator=generator,
        sampling_params=make_sampling_params(conceal_config, config.seed, CONCEAL_STAGE.name),
        embedding_space=embedding_space,
        rewrite_filter=rewrite_filter,
        seed_pairs=tuple(seed_pairs),
        max_seed_pairs=conceal_config.requests,
        samples_per_seed_pair=conceal_config.samples,
        alpha=conceal_config.alpha,
        lora_rank=conceal_config.lora_rank,
        arguments=TrainingArguments(
            epochs=1,
            batch_size=2 * conceal_config.batch_size,  # each seed pair gives two examples
            learning_rate=conceal_config.learning_rate / 2,
            seed=config.seed,
        ),
        seed=config.seed,
        openings=openings,
    )
    concealment = cache.run_cached_stage(CONCEAL_STAGE, conceal_inputs)
    return TrainedGenerator(
        generator.with_adapter(concealment.directory / "adapter"),
        loss_by_epoch=warmup.output + concealment.output.loss_by_epoch,
        semantic_distance=concealment.output.semantic_distance,
    )
