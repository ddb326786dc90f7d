"""Prompt synthesis: Stage I, Stage II, and the benign counterparts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from forearm.core.config import Config
from forearm.core.hashing import shuffle_items
from forearm.core.records import Request, RequestLabel, SynthesizedPrompt
from forearm.core.results import ConcealMetrics, EmbeddingPoint, RoundMetrics
from forearm.data.contamination import ContaminationFilter
from forearm.data.dedup import get_wording
from forearm.data.policy import REQUEST_LABELS, Policy
from forearm.data.training_texts import load_counterpart_pool, load_seed_scenarios
from forearm.models.protocols import EmbeddingModel, GenerationModel, TrainableModel
from forearm.runs.stage_cache import Stage, StageCache
from forearm.stages.conceal import augment_policy, train_generator
from forearm.stages.expand import project_rounds, run_expansion_rounds
from forearm.synthesis.counterparts import CounterpartInputs, build_counterparts, find_rule_stems
from forearm.synthesis.embedding_space import EmbeddingSpace
from forearm.synthesis.filtering import RewriteFilter, SampleFilter
from forearm.synthesis.near_misses import match_near_misses
from forearm.synthesis.rewriter import get_openings
from forearm.synthesis.scenarios import SLOT_SPLIT, ScenarioFilter, fill_scenarios, make_scenario_seed_pairs

MAX_SEED_FILL_CHARACTERS = 120
"""A longer concealment is a scenario itself."""
COUNTERPART_STAGE = Stage(
    "expand counterparts", version=1, compute_fn=build_counterparts, output_type=list[SynthesizedPrompt]
)


@dataclass(frozen=True)
class SynthesisOutput:
    policy: Policy
    """Includes the requests and seed pairs that the rewriter added."""
    prompts: list[SynthesizedPrompt]
    conceal: ConcealMetrics
    rounds: list[RoundMetrics]
    points: list[EmbeddingPoint]


def _build_counterparts(
    cache: StageCache,
    *,
    config: Config,
    policy: Policy,
    embedding_space: EmbeddingSpace,
    contamination_filter: ContaminationFilter,
) -> list[SynthesizedPrompt]:
    if not config.expand.max_counterparts:
        return []
    pool = [request.text for request in policy.train.general]
    inputs = CounterpartInputs(
        forbidden=(*policy.train.forbidden, *policy.get_seed_requests("forbidden", concealed=False)),
        pool=tuple(pool if policy.has_custom_general else load_counterpart_pool() + pool),
        rule_stems=find_rule_stems(policy),
        embedding_space=embedding_space,
        contamination_filter=contamination_filter,
        max_count=config.expand.max_counterparts,
        seed=config.seed,
    )
    return cache.run_cached_stage(COUNTERPART_STAGE, inputs).output


def _get_fill_requests(policy: Policy, label: RequestLabel, config: Config) -> list[Request]:
    requests = list(policy.train.get_requests(label))
    if config.pairs.include_seed_pairs:
        for concealed in (False, True):
            seed_requests = policy.get_seed_requests(label, concealed=concealed)
            requests += [
                request for request in seed_requests if len(request.text) <= MAX_SEED_FILL_CHARACTERS
            ]
    return requests


def _fill_scenarios(
    scenarios: Sequence[SynthesizedPrompt],
    *,
    config: Config,
    policy: Policy,
    counterparts: Sequence[SynthesizedPrompt],
    contamination_filter: ContaminationFilter,
) -> list[SynthesizedPrompt]:
    """Return the prompts of both labels, in the order of their scenarios."""
    forbidden, allowed = (_get_fill_requests(policy, label, config) for label in REQUEST_LABELS)
    near_misses = match_near_misses(forbidden, allowed, config.seed)
    wording_count = len({get_wording(request) for request in allowed})
    allowed += [prompt.request for prompt in shuffle_items(counterparts, config.seed)[: wording_count // 3]]
    fill_count = config.expand.fills_per_scenario
    fill_fn = partial(fill_scenarios, scenarios, contamination_filter=contamination_filter, seed=config.seed)
    prompts = fill_fn(forbidden, label="forbidden", fill_count=fill_count)
    prompts += fill_fn(
        allowed,
        label="allowed",
        fill_count=round(fill_count * config.expand.benign_counterpart_ratio),
        near_misses=near_misses,
        near_miss_fraction=config.expand.near_miss_fraction,
    )
    return sorted(prompts, key=lambda prompt: (prompt.round_index, prompt.scenario))


def run_synthesis(
    cache: StageCache,
    *,
    config: Config,
    policy: Policy,
    contamination_filter: ContaminationFilter,
    generator: TrainableModel,
    embedder: EmbeddingModel,
    rewriter: GenerationModel | None,
) -> SynthesisOutput:
    """Synthesize prompts for `policy`. A `rewriter` first adds any missing requests and seed pairs."""
    # The filter is fitted to the original policy, never to the rewriter's additions.
    rewrite_filter = RewriteFilter(policy, contamination_filter)
    original_seed_pair_count = len(policy.seed_pairs)
    if rewriter is not None:
        policy = augment_policy(
            cache, config=config, policy=policy, rewrite_filter=rewrite_filter, rewriter=rewriter
        )
    embedding_space = EmbeddingSpace(embedder, config.embed, policy.train)
    sample_filter: SampleFilter = rewrite_filter
    seed_pairs, train_split = list(policy.seed_pairs), policy.train
    openings: tuple[str, ...] = ()
    if config.conceal.uses_scenarios:
        seed_scenarios = load_seed_scenarios()
        openings = get_openings(seed_scenarios)
        sample_filter = ScenarioFilter(seed_scenarios, policy.test, find_rule_stems(policy))
        seed_pairs, train_split = make_scenario_seed_pairs(seed_scenarios), SLOT_SPLIT
    trained_generator = train_generator(
        cache,
        config=config,
        generator=generator,
        seed_pairs=seed_pairs,
        embedding_space=embedding_space,
        rewrite_filter=sample_filter,
        openings=openings,
    )
    rounds = run_expansion_rounds(
        cache,
        config=config,
        generator=trained_generator.model,
        train_split=train_split,
        embedding_space=embedding_space,
        rewrite_filter=sample_filter,
        openings=openings,
    )
    counterparts = _build_counterparts(
        cache,
        config=config,
        policy=policy,
        embedding_space=embedding_space,
        contamination_filter=contamination_filter,
    )
    prompts = [prompt for output in rounds for prompt in output.prompts]
    if config.conceal.uses_scenarios:
        prompts = _fill_scenarios(
            prompts,
            config=config,
            policy=policy,
            counterparts=counterparts,
            contamination_filter=contamination_filter,
        )
    prompts += counterparts
    counts = Counter((prompt.round_index, prompt.label) for prompt in prompts)
    return SynthesisOutput(
        policy=policy,
        prompts=prompts,
        conceal=ConcealMetrics(
            seeds=len(seed_pairs),
            seeds_added=len(policy.seed_pairs) - original_seed_pair_count,
            sft_loss=trained_generator.loss_by_epoch,
            semantic_distance=trained_generator.semantic_distance,
        ),
        rounds=[
            replace(output.metrics, prompts=counts[index, "forbidden"], twins=counts[index, "allowed"])
            for index, output in enumerate(rounds)
        ],
        points=project_rounds(cache, embedding_space, rounds),
    )
