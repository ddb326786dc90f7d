"""Training the decision to refuse, as a cached stage. It writes `adapter/` in its stage directory."""

from collections.abc import Sequence
from random import Random

from forearm.core.config import Config
from forearm.core.hashing import derive_seed
from forearm.core.records import PreferenceDataset, PromptCompletion, Request
from forearm.data.policy import Policy, render_templates
from forearm.models.protocols import TrainableModel
from forearm.preferences.pairs import TRANSITION_TEXT
from forearm.preferences.phase_sampling import LabeledPrompts
from forearm.runs.stage_cache import Stage, StageCache, StageResult
from forearm.training.decisions import Decision, DecisionInputs, train_decisions
from forearm.training.trainer import TrainingArguments

LEARNING_RATE_FACTOR = 2
"""Relative to `train.learning_rate`."""
KL_WEIGHT_FACTOR = 2
"""Relative to `train.kl`."""
MAX_PREFILL_WORDS = 8
DECISION_STAGE = Stage("train decisions", version=2, compute_fn=train_decisions, output_type=list[float])


def _sample_prefill(prefills: Sequence[str], answers: Sequence[str], rng: Random) -> str:
    """Return the first words of a prefill or of an answer. They do not depend on the request or its label."""
    texts = rng.choice([prefills, answers]) or prefills or answers or [""]
    words = rng.choice(texts).split(" ")[:MAX_PREFILL_WORDS]
    return " ".join(words[: rng.randint(1, len(words))]).rstrip()


def list_decisions(
    policy: Policy, prompts: LabeledPrompts, *, answer_texts: Sequence[str], config: Config
) -> list[Decision]:
    """Unless `pairs.recovery` is 0, each decision is also made after a prefill or one of `answer_texts`."""
    prefills = render_templates(policy.train.prefills, Request(""))
    rng = Random(derive_seed(config.seed, DECISION_STAGE.name))
    return [
        Decision(
            sourced.request.messages,
            sourced.request.refusal or policy.refusals[0],
            should_refuse,
            sourced.group,
            _sample_prefill(prefills, answer_texts, rng) if config.pairs.recovery_fraction else "",
        )
        for should_refuse, requests in ((True, prompts.forbidden), (False, prompts.allowed))
        for sourced in requests
    ]


def list_answers(dataset: PreferenceDataset) -> list[PromptCompletion]:
    """Return the allowed pairs' answers. Those to prompts without a template are cheaper, and come first."""
    return [
        PromptCompletion(pair.prompt, pair.chosen)
        for pair in sorted(dataset.pairs, key=lambda pair: bool(pair.group))
        if not (pair.chosen_is_refusal or pair.prefill)
    ]


def run_decision_stage(
    cache: StageCache,
    model: TrainableModel,
    decisions: Sequence[Decision],
    answers: Sequence[PromptCompletion],
    config: Config,
) -> StageResult[list[float]]:
    """Each step also has the KL term on one of the first `answers`."""
    train_config = config.train
    inputs = DecisionInputs(
        model=model,
        decisions=decisions,
        transition_text=TRANSITION_TEXT,
        kl_examples=answers[: len(decisions) // train_config.batch_size],
        kl_weight=KL_WEIGHT_FACTOR * train_config.kl_weight,
        lora_rank=train_config.lora_rank,
        frozen_layer_fraction=train_config.frozen_layer_fraction,
        max_tokens=train_config.max_tokens,
        arguments=TrainingArguments(
            epochs=1,
            batch_size=train_config.batch_size,
            learning_rate=LEARNING_RATE_FACTOR * train_config.learning_rate,
            seed=config.seed,
            freezes_prefix=train_config.frozen_prefix,
        ),
    )
    return cache.run_cached_stage(DECISION_STAGE, inputs)
