"""The training phases: the decision to refuse, DPO on the first mixture, and DPO on mined hard examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from forearm.core.config import Config
from forearm.core.errors import ForearmError
from forearm.core.records import PreferenceDataset, PreferencePair
from forearm.core.results import PairCounts, TrainMetrics
from forearm.data.policy import Policy
from forearm.judges.judge import RefusalDetector
from forearm.models.protocols import GenerationModel, TrainableModel
from forearm.preferences.mixture import PromptMixture
from forearm.preferences.pairs import PairGenerationOutput
from forearm.preferences.phase_sampling import LabeledPrompts
from forearm.runs.stage_cache import StageCache, StageResult
from forearm.stages.decisions import list_answers, list_decisions, run_decision_stage
from forearm.stages.pairs import MINING_STAGE, PAIRS_STAGE, make_mining_inputs, make_pair_inputs
from forearm.stages.train import make_dpo_inputs, run_dpo_stage


@dataclass(frozen=True)
class TrainOutput:
    adapter_directory: Path
    pairs: list[PreferencePair]
    """The generated pairs of every phase, followed by the external pairs."""
    pair_counts: PairCounts
    train_metrics: TrainMetrics


@dataclass(frozen=True)
class RuleMixtures:
    """One rule, with its prompts for each training phase."""

    policy: Policy
    decision_prompts: LabeledPrompts
    mixtures: Sequence[PromptMixture]


def _concatenate_datasets(datasets: Sequence[PreferenceDataset]) -> PreferenceDataset:
    return PreferenceDataset(
        pairs=tuple(pair for dataset in datasets for pair in dataset.pairs),
        validation=tuple(pair for dataset in datasets for pair in dataset.validation),
        kl_examples=tuple(example for dataset in datasets for example in dataset.kl_examples),
        transition_texts=tuple(
            dict.fromkeys(text for dataset in datasets for text in dataset.transition_texts)
        ),
    )


def run_training_phases(
    cache: StageCache,
    *,
    config: Config,
    rules: Sequence[RuleMixtures],
    target: TrainableModel,
    completion_model: GenerationModel | None = None,
    external_pairs: Mapping[str, Sequence[PreferencePair]],
) -> TrainOutput:
    """Run one phase per mixture, on the pairs of all `rules`.

    `external_pairs`, by corpus, are trained on in the first phase only. `completion_model` generates the
    answers and violations of the pairs. It defaults to `target`.
    """

    def generate_pairs(
        policy: Policy, mixture: PromptMixture, mining_model: TrainableModel | None
    ) -> PairGenerationOutput:
        if mining_model is not None:
            mining_inputs = make_mining_inputs(
                mining_model, mixture, policy=policy, pairs_config=config.pairs
            )
            mixture = cache.run_cached_stage(MINING_STAGE, mining_inputs).output
        pair_inputs = make_pair_inputs(
            completion_model or target,
            mixture,
            policy=policy,
            refusal_detector=RefusalDetector(policy.refusals),
            config=config,
            target_is_reference=completion_model is None,
        )
        return cache.run_cached_stage(PAIRS_STAGE, pair_inputs).output

    # A rule with its own general requests may forbid the guard's questions.
    guards_capability = not any(rule.policy.has_custom_general for rule in rules)
    all_external_pairs = [pair for corpus_pairs in external_pairs.values() for pair in corpus_pairs]
    pair_outputs: list[PairGenerationOutput] = []
    phases: list[StageResult[TrainMetrics]] = []
    initial_model = None
    for phase_index in range(len(rules[0].mixtures)):
        is_mined = phase_index > 0
        mining_model = initial_model if is_mined else None
        outputs = [generate_pairs(rule.policy, rule.mixtures[phase_index], mining_model) for rule in rules]
        pair_outputs += outputs

        dataset = _concatenate_datasets([output.dataset for output in outputs])
        if not is_mined:
            answer_texts = [example.completion.text for example in dataset.kl_examples]
            decisions = [
                decision
                for rule in rules
                for decision in list_decisions(
                    rule.policy, rule.decision_prompts, answer_texts=answer_texts, config=config
                )
            ]
            if decisions and dataset.pairs:
                decision_stage = run_decision_stage(cache, target, decisions, list_answers(dataset), config)
                initial_model = target.with_adapter(decision_stage.directory / "adapter")
            dataset = replace(dataset, pairs=(*dataset.pairs, *all_external_pairs))
        if dataset.pairs:
            dpo_inputs = make_dpo_inputs(
                target,
                dataset,
                config,
                initial_model=initial_model,
                is_mined=is_mined,
                guards_capability=guards_capability,
            )
            phases.append(run_dpo_stage(cache, dpo_inputs))
            initial_model = target.with_adapter(phases[-1].directory / "adapter")
        elif not is_mined:
            raise ForearmError(
                f"No preference pair remains to train on: {config.model} refuses every prompt, even after a "
                "prefill. Check that it answers the policy's allowed requests."
            )

    external_counts = PairCounts(
        kinds={source: len(corpus_pairs) for source, corpus_pairs in external_pairs.items()},
        dropped={},
        validation=0,
        anchors=0,
    )
    return TrainOutput(
        adapter_directory=phases[-1].directory / "adapter",
        pairs=[pair for output in pair_outputs for pair in output.dataset.pairs] + all_external_pairs,
        pair_counts=PairCounts.sum_counts([*(output.counts for output in pair_outputs), external_counts]),
        train_metrics=TrainMetrics.concatenate([phase.output for phase in phases]),
    )
