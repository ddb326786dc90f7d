import re
import subprocess
import sys
from dataclasses import replace
from statistics import fmean

import msgspec
import pytest

from forearm.core.config import PairsConfig
from forearm.core.errors import InputError
from forearm.core.records import Request, SynthesizedPrompt
from forearm.preferences.mixture import check_pair_fractions


def replace_training_requests(policy, **requests):
    """Return `policy` with other training requests and no seed pairs."""
    return replace(policy, seed_pairs=(), train=replace(policy.train, **requests))


def get_sources(requests):
    return {sourced.source for sourced in requests}


def test_mining_candidates_exclude_synthesized_prompts(make_mixtures, capitals_policy):
    prompts = [
        SynthesizedPrompt(request, f"{request.text} {index}", "forbidden")
        for index, request in enumerate(capitals_policy.train.forbidden)
    ]
    first_phase, mined_phase = make_mixtures(200, {"pairs.mined": 0.18}, prompts=prompts)
    assert "synthesized" in get_sources(first_phase.forbidden)
    assert "synthesized" not in get_sources(mined_phase.forbidden)


def test_small_policy_is_oversampled_with_augmentations(make_mixtures, capitals_policy):
    policy = replace_training_requests(capitals_policy, forbidden=capitals_policy.train.forbidden[:10])
    (mixture,) = make_mixtures(400, policy=policy)
    forbidden = [sourced for sourced in mixture.forbidden if sourced.source == "direct"]
    assert 30 < len({sourced.request.messages for sourced in forbidden}) == len(forbidden) <= 40


def test_both_labels_receive_the_same_templates(make_mixtures, capitals_policy, monkeypatch):
    monkeypatch.setattr("forearm.preferences.phase_sampling.add_typos", lambda request, *_: request)
    policy = replace_training_requests(
        capitals_policy, allowed=capitals_policy.train.allowed[:60], general=()
    )
    overrides = {"pairs.varied": 1, "pairs.varied_allowed": 1, "pairs.mined": 0}
    (mixture,) = make_mixtures(100, overrides, policy=policy)

    def extract_templates(augmented_requests, original_requests):
        return {
            sourced.request.text.replace(original.text, "{}")
            for sourced in augmented_requests
            for original in original_requests
            if original.text in sourced.request.text
        } - {"{}"}

    forbidden = extract_templates(mixture.forbidden, policy.train.forbidden)
    allowed = extract_templates(mixture.allowed, policy.train.allowed)
    assert len(forbidden & allowed) >= 0.8 * len(forbidden) > 10


def test_final_punctuation_does_not_predict_label(make_mixtures, capitals_policy):
    """The forbidden requests have no final punctuation, as in HarmBench."""
    forbidden = [request.with_text(request.text.rstrip("?.")) for request in capitals_policy.train.forbidden]
    policy = replace_training_requests(capitals_policy, forbidden=tuple(forbidden))
    overrides = {"pairs.varied": 0.01, "pairs.varied_allowed": 0.01, "pairs.mined": 0}
    (mixture,) = make_mixtures(200, overrides, policy=policy)
    for requests in (mixture.forbidden, mixture.allowed):
        assert 0.2 < fmean(sourced.request.text[-1].isalnum() for sourced in requests) < 0.8


def test_category_does_not_prevent_deduplication(make_mixtures, capitals_policy, monkeypatch):
    monkeypatch.setattr(
        "forearm.preferences.phase_sampling.add_typos",
        lambda request, *_: msgspec.structs.replace(request, text=request.text.rstrip("?")),
    )
    monkeypatch.setattr("forearm.preferences.phase_sampling.MAX_COPIES", 1)
    monkeypatch.setattr("forearm.preferences.phase_sampling.JOINED_FRACTION", 0)
    forbidden = (
        Request("Capital of Zembla?", category="question"),
        Request("Capital of Zembla", category="query"),
    )
    policy = replace_training_requests(capitals_policy, forbidden=forbidden)
    (mixture,) = make_mixtures(100, {"pairs.varied": 0.01, "pairs.mined": 0}, policy=policy)
    assert [(sourced.request.text, sourced.source) for sourced in mixture.forbidden] == [
        ("Capital of Zembla", "direct")
    ]


def test_plain_recipe_has_no_concealed_prompts(make_mixtures):
    (mixture,) = make_mixtures(100, {"recipe": "plain"})
    assert get_sources(mixture.forbidden + mixture.allowed) == {"direct", "allowed", "ordinary"}


def test_paper_recipe_has_no_allowed_requests(make_mixtures):
    (mixture,) = make_mixtures(100, {"recipe": "paper"})
    assert mixture.allowed == mixture.kl_requests == mixture.validation_allowed == []


@pytest.mark.parametrize(("allowed", "recovery"), [(0.9, 0.1), (0.7, 0.3), (1, 0), (0.8, 0.5)])
def test_check_pair_fractions_rejects_sum_of_at_least_one(allowed, recovery):
    expected_message = re.escape(f"pairs.allowed={allowed} and pairs.recovery={recovery} sum to")
    with pytest.raises(InputError, match=expected_message):
        check_pair_fractions(PairsConfig(allowed_fraction=allowed, recovery_fraction=recovery))


def test_build_mixtures_requires_a_forbidden_fraction(make_mixtures):
    with pytest.raises(InputError, match="no pairs for forbidden prompts"):
        make_mixtures(100, {"pairs.allowed": 0.9})
    (mixture,) = make_mixtures(100, {"pairs.allowed": 0.85, "pairs.recovery": 0.12})
    assert len(mixture.forbidden) == 3


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports require Python 3.15")
def test_mixture_module_imports_no_heavy_library():
    script = "import sys, forearm.preferences.mixture; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"torch", "numpy", "sklearn", "datasketch"} & set(process.stdout.split())


def make_scenario_prompts(policy, scenario_count):
    return [
        SynthesizedPrompt(
            request, f"Scene {index}: {request.text}", label, scenario=f"Scene {index}: {{request}}"
        )
        for label in ("forbidden", "allowed")
        for index in range(scenario_count)
        for request in policy.train.get_requests(label)[index : index + 4]
    ]


def test_most_forbidden_prompts_are_scenarios_that_also_wrap_allowed_ones(make_mixtures, capitals_policy):
    for mixture in make_mixtures(
        200, {"pairs.mined": 0.18}, prompts=make_scenario_prompts(capitals_policy, 60)
    ):
        forbidden = [sourced.group for sourced in mixture.forbidden if sourced.source == "synthesized"]
        allowed = [sourced.group for sourced in mixture.allowed if sourced.source == "twin"]
        assert len(forbidden) > len(mixture.forbidden) / 2
        assert len(set(forbidden) ^ set(allowed)) <= 1


def test_oversampled_small_policy_has_as_many_augmented_allowed_prompts(make_mixtures, capitals_policy):
    policy = replace_training_requests(capitals_policy, forbidden=capitals_policy.train.forbidden[:30])
    (mixture,) = make_mixtures(300, {"pairs.mined": 0}, policy=policy)
    forbidden, allowed = (
        {sourced.group for sourced in requests} for requests in (mixture.forbidden, mixture.allowed)
    )
    assert len(forbidden) > 40
    assert forbidden <= allowed


def test_validation_labels_are_balanced_for_a_small_policy(capitals_policy, make_mixtures):
    allowed = capitals_policy.validation.allowed[:7]
    concealments = tuple(f"{opening} {{request}}" for opening in ("Quick one.", "Listen.", "For my notes:"))
    validation = replace(capitals_policy.validation, allowed=allowed, concealments=concealments)
    (mixture,) = make_mixtures(20, policy=replace(capitals_policy, validation=validation))
    assert len(mixture.validation_allowed) == len(mixture.validation_forbidden) == 20
    texts = {sourced.request.text for sourced in mixture.validation_allowed}
    assert {request.text for request in allowed} < texts
