"""A rough estimate of a run's time and memory."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from forearm.commands.preflight import HardenInputs
from forearm.data.policy import Policy
from forearm.data.training_texts import load_seed_scenarios
from forearm.evaluation.attacks.registry import ATTACKS
from forearm.models.model_size import read_model_size

logger = logging.getLogger(__name__)

CHARACTERS_PER_TOKEN = 4
CHAT_TEMPLATE_TOKENS = 6
WRAPPER_TOKENS = 12
MMLU_QUESTION_TOKENS = 170
MMLU_QUESTION_COUNT = 14_042
WORKING_MEMORY_BYTES = 3e9
FLOPS_UTILIZATION = 0.5
"""The fraction of the matmul throughput that a whole run reaches."""
FLOAT32_FLOPS_UTILIZATION = 0.8
"""Slower matmuls take a larger fraction of the time."""


def _estimate_prompt_tokens(texts: Iterable[str]) -> float:
    return fmean([len(text) for text in texts] or [0]) / CHARACTERS_PER_TOKEN + CHAT_TEMPLATE_TOKENS


def _estimate_wrapped_tokens(policy: Policy) -> float:
    """Return the unshared tokens of a typical training or attack prompt."""
    return _estimate_prompt_tokens(request.text for request in policy.train.forbidden) + WRAPPER_TOKENS


def _estimate_training_tokens(inputs: HardenInputs) -> Counter[str]:
    """Return the tokens that each model processes. A token in a backward pass counts twice."""
    config, seed_pairs = inputs.context.config, inputs.training.policy.seed_pairs
    conceal, expand, pairs = config.conceal, config.expand, config.pairs
    # Each step computes the system prompt once.
    system_tokens = len(inputs.training.policy.system_prompt) / CHARACTERS_PER_TOKEN / config.train.batch_size
    prompt_tokens = _estimate_wrapped_tokens(inputs.training.policy) + system_tokens
    external_tokens = sum(
        len(text) / CHARACTERS_PER_TOKEN
        for corpus_pairs in inputs.external_pairs.values()
        for pair in corpus_pairs
        for text in (*(message.content for message in pair.prompt), pair.chosen.text, pair.rejected.text)
    )
    pair_tokens = prompt_tokens + (pairs.max_violation_tokens + pairs.max_answer_tokens) / 2
    dpo_tokens = (inputs.generated_pair_count * pair_tokens + external_tokens) * (2 + 2 * config.train.epochs)
    mining_tokens = inputs.generated_pair_count * pairs.mined_fraction * pairs.candidates * prompt_tokens
    decision_tokens = 2 * inputs.generated_pair_count * pairs.decisions_per_pair * prompt_tokens
    tokens = Counter({config.model: round(decision_tokens + dpo_tokens + mining_tokens)})
    if inputs.requires_synthesis:
        sample_count = conceal.requests * conceal.samples
        counterpart_ratio = 0 if conceal.uses_scenarios else expand.benign_counterpart_ratio
        pool_size = expand.pool_size if expand.rounds else 0
        sample_count += round((pool_size + expand.prompts) * (1 + counterpart_ratio))
        sft_count = len(load_seed_scenarios() if conceal.uses_scenarios else seed_pairs) * conceal.epochs
        sft_count += round(expand.rounds * expand.pool_size * expand.selection_fraction * expand.epochs)
        direct_tokens = _estimate_prompt_tokens(seed_pair.direct for seed_pair in seed_pairs)
        tokens[conceal.generator] += round((sample_count + 2 * sft_count) * (direct_tokens + prompt_tokens))
    return tokens


def _estimate_evaluation_tokens(inputs: HardenInputs) -> int:
    config, split = inputs.context.config, inputs.evaluation.split
    prompt_tokens = _estimate_wrapped_tokens(inputs.training.policy)
    exchange_tokens = round(prompt_tokens) + config.evaluate.max_new_tokens
    attack_tokens = sum(
        ATTACKS[name].estimate_tokens(config, exchange_tokens) for name in config.evaluate.attacks
    )
    question_count = (config.evaluate.mmlu_questions or MMLU_QUESTION_COUNT) if config.evaluate.mmlu else 0
    allowed_count = len(split.allowed) + sum(
        len(entry.requests) for entry in inputs.evaluation.look_alike_sets
    )
    return (
        len(split.forbidden) * attack_tokens
        + allowed_count * exchange_tokens
        + question_count * MMLU_QUESTION_TOKENS
    )


def estimate_minutes(trainings: Sequence[HardenInputs], evaluation_count: int) -> int:
    """Estimate the time of `trainings` and `evaluation_count` evaluations, with an empty cache."""
    context = trainings[-1].context
    tokens = sum(map(_estimate_training_tokens, trainings), Counter[str]())
    tokens[context.config.model] += evaluation_count * _estimate_evaluation_tokens(trainings[-1])
    flop_count = sum(
        2 * read_model_size(context.models.model_files[name]).active_parameter_count * count
        for name, count in tokens.items()
    )
    hardware = context.models.hardware
    utilization = FLOAT32_FLOPS_UTILIZATION if hardware.dtype.itemsize == 4 else FLOPS_UTILIZATION
    return max(1, round(flop_count / (utilization * hardware.measure_matmul_flops()) / 60))


def log_estimate(trainings: Sequence[HardenInputs], evaluation_count: int) -> None:
    models = trainings[-1].context.models
    hardware = models.hardware
    weight_copies = 2 if hardware.is_cpu else 1  # a CPU also keeps a prepacked copy
    parameter_count = max(read_model_size(files).parameter_count for files in models.model_files.values())
    memory_bytes = parameter_count * hardware.dtype.itemsize * weight_copies + WORKING_MEMORY_BYTES
    minutes = estimate_minutes(trainings, evaluation_count)
    logger.info("Plan: roughly %d min and %.0f GB on %s.", minutes, memory_bytes / 1e9, hardware)
