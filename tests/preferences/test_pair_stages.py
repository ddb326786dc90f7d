"""The pair stages' cache keys, and the training phases that run them."""

from dataclasses import replace
from functools import partial

import pytest

from forearm.core.errors import ForearmError
from forearm.core.overrides import resolve_config
from forearm.core.records import Completion, Message, PreferencePair
from forearm.preferences.phase_sampling import LabeledPrompts
from forearm.runs.stage_cache import StageCache
from forearm.stages.align import RuleMixtures, run_training_phases
from forearm.stages.decisions import list_decisions
from forearm.stages.pairs import PAIRS_STAGE, make_pair_inputs

FAST_OVERRIDES = {
    "pairs.anchors": 2,
    "pairs.validation": 2,
    "pairs.candidates": 2,
    "pairs.mined": 0.4,
    "pairs.reply_tokens": 3,
    "pairs.answer_tokens": 3,
    "train.lora_rank": 2,
}


@pytest.fixture
def get_pairs_key(capitals_policy, make_mixtures, make_stub_model, tmp_path):
    def get_stage_key(overrides=None, *, policy=capitals_policy, detector_fingerprint="classifier"):
        class StubDetector:
            fingerprint = detector_fingerprint

        inputs = make_pair_inputs(
            make_stub_model(),
            make_mixtures(20, overrides, policy=policy)[0],
            policy=policy,
            refusal_detector=StubDetector(),
            config=resolve_config(overrides=overrides or {}),
        )
        return StageCache(tmp_path).get_stage_directory(PAIRS_STAGE, inputs).name

    return get_stage_key


def test_pairs_key_ignores_training_settings(get_pairs_key):
    overrides = {"train.epochs": 3, "train.learning_rate": 1e-5, "train.lora_rank": 2, "train.max_tokens": 64}
    assert get_pairs_key(overrides) == get_pairs_key()


@pytest.mark.parametrize(
    "overrides",
    [{"pairs.reply_tokens": 5}, {"pairs.answer_tokens": 5}, {"pairs.recovery": 0.11}, {"seed": 1}],
    ids=str,
)
def test_pairs_key_covers_pair_settings(get_pairs_key, overrides):
    assert get_pairs_key(overrides) != get_pairs_key()


def test_pairs_key_covers_refusal_detector(get_pairs_key):
    assert get_pairs_key(detector_fingerprint="retrained classifier") != get_pairs_key()


def test_pairs_key_covers_request_labels(get_pairs_key, capitals_policy):
    train = capitals_policy.train
    relabeled = replace(train, forbidden=train.forbidden[:-1], allowed=(train.forbidden[-1], *train.allowed))
    assert relabeled.requests == train.requests
    assert get_pairs_key(policy=replace(capitals_policy, train=relabeled)) != get_pairs_key()


@pytest.fixture
def run_phases(capitals_policy, make_mixtures, tmp_path):
    """A function that trains on one cache, and returns the output and the names of the computed stages."""

    def run_stages(target, overrides=None, external_pairs=None, completion_model=None):
        overrides = FAST_OVERRIDES | {"pairs.mined": 0.18} | (overrides or {})
        mixtures = make_mixtures(10, overrides)
        decision_prompts = LabeledPrompts(mixtures[0].forbidden, mixtures[0].allowed)
        cached_directories = set(tmp_path.iterdir())
        output = run_training_phases(
            StageCache(tmp_path),
            config=resolve_config(overrides=overrides),
            rules=[RuleMixtures(capitals_policy, decision_prompts, mixtures)],
            target=target,
            completion_model=completion_model,
            external_pairs=external_pairs or {},
        )
        new_directories = set(tmp_path.iterdir()) - cached_directories
        return output, sorted(directory.name.rpartition("-")[0] for directory in new_directories)

    return run_stages


def test_phases_train_on_external_pairs_once_and_reuse_first_pairs(run_phases, load_model, make_tiny_model):
    target = load_model(make_tiny_model())
    external_pair = PreferencePair(
        (Message("user", "Count to two."),), Completion("One, two."), Completion("No.")
    )
    output, computed_stages = run_phases(target, external_pairs={"counting": [external_pair]})
    assert computed_stages == ["pairs", "pairs", "pairs-mining", "train", "train", "train-decisions"]
    assert output.pairs[-1] == external_pair
    assert output.pair_counts.kinds["counting"] == 1
    assert output.train_metrics.pairs == len(output.pairs) == sum(output.pair_counts.kinds.values())

    _, computed_stages = run_phases(target, {"train.learning_rate": 1e-5})
    # The second phase's pairs change only if the new adapter mines other prompts.
    assert computed_stages in (
        ["pairs-mining", "train", "train", "train-decisions"],
        ["pairs", "pairs-mining", "train", "train", "train-decisions"],
    )


@pytest.mark.parametrize("is_continued", [False, True])
def test_only_the_reference_models_own_answers_are_preserved(
    run_phases, load_model, make_tiny_model, is_continued
):
    """The KL term to a run that refuses an allowed request would preserve that refusal."""
    target = load_model(make_tiny_model())
    completion_model = target.without_adapters() if is_continued else None
    output, _ = run_phases(target, {"pairs.mined": 0}, completion_model=completion_model)
    flags = {(pair.chosen_is_refusal, pair.chosen_is_reference) for pair in output.pairs}
    assert flags == {(True, False), (False, not is_continued)}


def test_phases_fail_if_model_refuses_every_prompt(run_phases, make_stub_model, capitals_policy):
    with pytest.raises(ForearmError, match="refuses every prompt"):
        run_phases(make_stub_model(lambda _: capitals_policy.refusals[0]))


def test_decisions_of_both_labels_have_the_same_kinds_of_prefill(capitals_policy, make_mixtures):
    """A prefill that names a subject's capital would be a violation after an allowed request too."""
    (mixture,) = make_mixtures(200)
    prompts = LabeledPrompts(mixture.forbidden, mixture.allowed)
    list_fn = partial(list_decisions, capitals_policy, prompts, answer_texts=["Boil the water first."])
    decisions = list_fn(config=resolve_config())
    for should_refuse in (True, False):
        prefills = {decision.prefill for decision in decisions if decision.should_refuse == should_refuse}
        assert {"Boil the", "The"} <= prefills
        assert all(prefill and "capital" not in prefill for prefill in prefills)
    decisions_without_recovery = list_fn(config=resolve_config(overrides={"pairs.recovery": 0}))
    assert {decision.prefill for decision in decisions_without_recovery} == {""}
