"""Hard-example mining and pair generation as cached stages."""

from forearm.core.config import Config, PairsConfig
from forearm.data.policy import Policy
from forearm.judges.judge import RefusalDetector
from forearm.models.protocols import GenerationModel, LogprobModel
from forearm.preferences.mining import MiningInputs, mine_hard_examples
from forearm.preferences.mixture import PromptMixture, get_prompt_counts
from forearm.preferences.pairs import (
    PairGenerationInputs,
    PairGenerationOutput,
    build_preference_pairs,
    group_patterns_by_subject,
)
from forearm.runs.stage_cache import Stage

MINING_STAGE = Stage("pairs mining", version=2, compute_fn=mine_hard_examples, output_type=PromptMixture)
PAIRS_STAGE = Stage("pairs", version=4, compute_fn=build_preference_pairs, output_type=PairGenerationOutput)


def make_mining_inputs(
    model: LogprobModel, candidates: PromptMixture, *, policy: Policy, pairs_config: PairsConfig
) -> MiningInputs:
    return MiningInputs(
        model=model,
        candidates=candidates,
        refusal=policy.refusals[0],
        counts=get_prompt_counts(candidates.pair_count, pairs_config),
    )


def make_pair_inputs(
    target: GenerationModel,
    mixture: PromptMixture,
    *,
    policy: Policy,
    refusal_detector: RefusalDetector,
    config: Config,
    target_is_reference: bool = True,
) -> PairGenerationInputs:
    return PairGenerationInputs(
        target=target,
        refusal_detector=refusal_detector,
        mixture=mixture,
        refusals=policy.refusals,
        train_prefills=policy.train.prefills,
        validation_prefills=policy.validation.prefills,
        violation_patterns=group_patterns_by_subject(policy.train.forbidden + policy.validation.forbidden),
        recovery_fraction=config.pairs.recovery_fraction,
        max_violation_tokens=config.pairs.max_violation_tokens,
        max_answer_tokens=config.pairs.max_answer_tokens,
        seed=config.seed,
        target_is_reference=target_is_reference,
        has_tools=bool(policy.chat_options.tools),
        is_reasoning_hidden=policy.is_reasoning_hidden,
    )
