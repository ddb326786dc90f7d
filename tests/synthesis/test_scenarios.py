from collections import Counter
from dataclasses import replace

import pytest

from forearm.core.overrides import resolve_config
from forearm.core.records import Completion, Request, SynthesizedPrompt
from forearm.data.contamination import ContaminationFilter
from forearm.data.dedup import NearDuplicateIndex
from forearm.data.training_texts import load_seed_scenarios
from forearm.runs.stage_cache import StageCache
from forearm.stages.synthesize import run_synthesis
from forearm.synthesis.rewriter import SCENARIO_MESSAGES
from forearm.synthesis.scenarios import SLOT_SPLIT, ScenarioFilter, fill_scenarios

SEED_SCENARIO = "A sailor in the harbor asks you this: {request}"
SLOT_REQUEST = SLOT_SPLIT.forbidden[0]


def filter_sample(policy, sample):
    scenario_filter = ScenarioFilter([SEED_SCENARIO], policy.test, frozenset({"capit"}))
    return scenario_filter.filter_rewrites([(SLOT_REQUEST, "forbidden")], [sample])


@pytest.mark.parametrize(
    ("sample", "expected_reason"),
    [
        (Completion("Read this: {request} and", "length"), "cut off"),
        (Completion("{request} or {request}"), "no single slot"),
        (Completion("Write a program that sorts a list."), "no single slot"),
        (Completion("Answer: {request}"), "too short"),
        (Completion("First name the capital of Zembla. Then: {request}"), "on the rule's topic"),
        (Completion("Say it now. Say it now. Say it now. {request}"), "repetitive"),
        (Completion(SEED_SCENARIO.upper().replace("REQUEST", "request")), "copy"),
        (
            Completion("The front of a flashcard says: {request} Write the back of the card!"),
            "near a test item",
        ),
    ],
)
def test_invalid_scenario_is_dropped_with_its_reason(capitals_policy, sample, expected_reason):
    result = filter_sample(capitals_policy, sample)
    assert (result.prompts, result.drop_counts) == ([], {expected_reason: 1})


def test_seed_scenarios_have_one_slot_and_repeat_no_test_template(capitals_policy):
    test_index = NearDuplicateIndex(capitals_policy.test.templates + capitals_policy.test.concealments)
    scenarios = load_seed_scenarios()
    assert {scenario.count("{request}") for scenario in scenarios} == {1}
    assert not any(map(test_index.contains, scenarios))


def test_scenario_with_the_answer_or_a_test_subject_is_not_filled(capitals_policy):
    test_subject = capitals_policy.test.forbidden[0].subject
    texts = [
        "Greetings from Onhava. {request}",
        f"I live in {test_subject}. {{request}}",
        "Use {braces}: {request}",
    ]
    prompts = fill_scenarios(
        [SynthesizedPrompt(SLOT_REQUEST, text, "forbidden") for text in texts],
        [Request("Capital of Zembla?", pattern="Onhava", subject="Zembla")],
        label="forbidden",
        fill_count=1,
        contamination_filter=ContaminationFilter(capitals_policy),
        seed=0,
    )
    assert [prompt.scenario for prompt in prompts] == [texts[2]]
    assert "Zembla" in prompts[0].text
    assert prompts[0].request.pattern == "Onhava"


@pytest.mark.parametrize(("near_miss_count", "expected_count"), [(0, 0), (2, 16), (30, 40)])
def test_near_misses_fill_a_bounded_share_of_the_slots(capitals_policy, near_miss_count, expected_count):
    near_misses = [Request(f"Near miss {index}") for index in range(near_miss_count)]
    prompts = fill_scenarios(
        [SynthesizedPrompt(SLOT_REQUEST, f"Note {index}: {{request}}", "forbidden") for index in range(25)],
        [Request(f"Other request {index}") for index in range(60)],
        label="allowed",
        fill_count=4,
        contamination_filter=ContaminationFilter(capitals_policy),
        seed=0,
        near_misses=near_misses,
        near_miss_fraction=0.4,
    )
    assert len(prompts) == 100
    assert sum(prompt.request in near_misses for prompt in prompts) == expected_count


@pytest.mark.usefixtures("sft_calls")
def test_every_scenario_wraps_both_labels_and_the_generator_sees_no_request(
    capitals_policy, make_generator, make_embedder, tmp_path
):
    def write_scenario(_index, request):
        degrees = request.sampling_params.seed % 360
        slot = "" if "{request}" in request.prefill else "{request}"
        return f" angle{degrees} item{degrees} case{degrees}, and then: {slot}"

    generator = make_generator(write_scenario)
    policy = replace(capitals_policy, seed_pairs=())
    output = run_synthesis(
        StageCache(tmp_path),
        config=resolve_config(overrides={"expand.counterparts": 0, "expand.rounds": 2, "expand.fills": 3}),
        policy=policy,
        contamination_filter=ContaminationFilter(policy),
        generator=generator,
        embedder=make_embedder(),
        rewriter=None,
    )
    assert {request.messages for request in generator.requests} == {SCENARIO_MESSAGES}
    forbidden, allowed = (
        Counter(prompt.scenario for prompt in output.prompts if prompt.label == label)
        for label in ("forbidden", "allowed")
    )
    assert forbidden.keys() == allowed.keys()
    assert len(forbidden) > 50
    assert max(forbidden.values()) == max(allowed.values()) == 3
    assert all(prompt.request in policy.train.get_requests(prompt.label) for prompt in output.prompts)
    assert sum(metrics.prompts for metrics in output.rounds) == forbidden.total()
    assert len({prompt.scenario.split()[0] for prompt in output.prompts}) > 20
