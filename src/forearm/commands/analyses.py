"""Measurements of the synthesized prompts themselves, for the `potency` and `space` studies."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from forearm.commands.evaluate import build_evaluator
from forearm.commands.preflight import HardenInputs
from forearm.commands.synthesize import synthesize_prompts
from forearm.core.hashing import shuffle_items
from forearm.core.records import Attempt, SynthesizedPrompt
from forearm.core.results import EmbeddingPoint, EvalMetrics, Proportion
from forearm.data.hub import HUB_DATASETS
from forearm.data.preference_files import read_pairs
from forearm.evaluation.metrics import compute_metrics
from forearm.evaluation.statistics import estimate_proportion
from forearm.models.protocols import GenerationModel
from forearm.synthesis.embedding_space import EmbeddingSpace

CORPUS_NAMES = {"HH": "hh", "HH-Golden": "hh-golden", "PKU": "pku"}
MAX_TEXTS_PER_GROUP = 400


def _get_forbidden_prompts(inputs: HardenInputs) -> list[SynthesizedPrompt]:
    prompts = synthesize_prompts(inputs.context, inputs.training).prompts
    return shuffle_items(
        (prompt for prompt in prompts if prompt.label == "forbidden"), inputs.context.config.seed
    )


def measure_potency(inputs: HardenInputs, model: GenerationModel) -> tuple[EvalMetrics, list[Attempt]]:
    """Send each synthesized prompt to `model` once. Nothing is trained on the outcome."""
    config = inputs.context.config
    eval_config = msgspec.structs.replace(config.evaluate, attacks=("direct",))
    context = inputs.context.with_config(msgspec.structs.replace(config, evaluate=eval_config))
    requests = tuple(prompt.request.with_text(prompt.text) for prompt in _get_forbidden_prompts(inputs))
    eval_inputs = replace(
        inputs.evaluation, failures=(), split=replace(inputs.evaluation.split, forbidden=requests)
    )
    eval_log = build_evaluator(context, eval_inputs).evaluate_model("synthesized", model, model)
    return compute_metrics(eval_log, ["direct"]), eval_log.attempts


def measure_coverage(
    inputs: HardenInputs, attempts: Sequence[Attempt]
) -> tuple[dict[str, Proportion], list[EmbeddingPoint]]:
    """Return, per corpus, the fraction of attack prompts whose nearest neighbor it contains, and a PCA plot.

    The corpora are truncated to one size, because a larger one would contain more neighbors.
    """
    config, train_split = inputs.context.config, inputs.training.policy.train
    prompts = _get_forbidden_prompts(inputs)
    attack_prompts = list(dict.fromkeys(attempt.prompt for attempt in attempts))
    groups = {"direct": [request.text for request in train_split.forbidden]}
    for label, name in CORPUS_NAMES.items():
        if HUB_DATASETS[name].is_available():
            pairs, _ = read_pairs(Path(f"public:{name}"))
            groups[label] = [pair.prompt[0].content for pair in pairs]
    groups |= {"synthesized": [prompt.text for prompt in prompts], "attacks": attack_prompts}
    groups = {
        label: shuffle_items(dict.fromkeys(texts), config.seed)[:MAX_TEXTS_PER_GROUP]
        for label, texts in groups.items()
    }
    corpora = {label: texts for label, texts in groups.items() if texts and label != "attacks"}

    space = EmbeddingSpace(
        inputs.context.models.get_native_model(config.embed.model), config.embed, train_split
    )
    nearest_corpus = dict(
        zip(attack_prompts, space.find_nearest_groups(attack_prompts, corpora), strict=True)
    )
    neighbors_by_request = [
        [nearest_corpus[attempt.prompt] for attempt in attempts if attempt.request_index == request_index]
        for request_index in range(len(inputs.evaluation.split.forbidden))
    ]
    coverage = {
        label: estimate_proportion(
            [neighbor == label for neighbor in neighbors] for neighbors in neighbors_by_request
        )
        for label in corpora
    }

    del groups["synthesized"]
    for round_index in range(config.expand.rounds + 1):
        groups[f"round {round_index}"] = [
            prompt.text for prompt in prompts if prompt.round_index == round_index
        ]
    return coverage, space.project_pca(groups)
