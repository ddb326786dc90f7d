"""`run_synthesis` with scripted models: its outputs, and the stages that each input invalidates."""

from dataclasses import replace

import pytest

from forearm.core.hashing import derive_seed
from forearm.core.overrides import resolve_config
from forearm.data.contamination import ContaminationFilter
from forearm.runs.stage_cache import StageCache
from forearm.stages.synthesize import run_synthesis
from forearm.synthesis.rewriter import PARAPHRASE_INSTRUCTION, REWRITE_INSTRUCTION

BASE_OVERRIDES = {
    "conceal.method": "rewrite",
    "expand.twins": 0.75,
    "expand.counterparts": 0,
    "conceal.examples": 8,
    "conceal.seeds": 10,
    "conceal.requests": 2,
    "conceal.samples": 2,
    "expand.pool": 8,
    "expand.keep": 0.5,
    "expand.rounds": 2,
    "expand.prompts": 6,
}
REWRITER_STAGES = {"conceal-examples", "conceal-seeds"}
ROUND_STAGES = {"expand-round-1", "expand-round-2"}
EXPAND_STAGES = {"expand-pool", *ROUND_STAGES}
ALL_STAGES = {*REWRITER_STAGES, "conceal-warm-up", "conceal", *EXPAND_STAGES, "expand-map"}

pytestmark = pytest.mark.usefixtures("sft_calls")


@pytest.fixture
def policy(capitals_policy):
    """A policy with too few requests and seed pairs for `BASE_OVERRIDES`."""
    train = capitals_policy.train
    forbidden = [request for request in train.forbidden if "capital" in request.text]
    allowed = [
        request.with_text(f"Which currency and language in {request.subject} are official?")
        for request in forbidden
    ]
    seed_pairs = [pair for pair in capitals_policy.seed_pairs if pair.label == "forbidden" and pair.subject]
    return replace(
        capitals_policy,
        train=replace(train, forbidden=tuple(forbidden[:6]), allowed=tuple(allowed[:6]), general=()),
        seed_pairs=tuple(seed_pairs[:8]),
    )


@pytest.fixture
def generator(policy, make_generator, make_rewrite):
    """Returns a valid rewrite at an angle that depends on the RNG seed."""
    subjects = {request.subject for request in policy.train.requests}
    subjects |= {seed_pair.subject for seed_pair in policy.seed_pairs}

    def get_rewrite(index, request):
        text = request.messages[-1].content
        subject = max((subject for subject in sorted(subjects) if subject in text), key=len, default="")
        label = "allowed" if "currency" in text else "forbidden"
        return make_rewrite(request.sampling_params.seed % 360, label, subject)

    return make_generator(get_rewrite)


@pytest.fixture
def synthesize(policy, generator, make_embedder, tmp_path):
    """A function that runs on one cache, and returns the output and the names of the computed stages."""

    def run_stages(overrides=None, *, policy=policy, embedder_fingerprint="embedder"):
        cached_directories = set(tmp_path.iterdir())
        output = run_synthesis(
            StageCache(tmp_path),
            config=resolve_config(overrides=BASE_OVERRIDES | (overrides or {})),
            policy=policy,
            contamination_filter=ContaminationFilter(policy),
            generator=generator,
            embedder=make_embedder(embedder_fingerprint),
            rewriter=generator,
        )
        new_directories = set(tmp_path.iterdir()) - cached_directories
        return output, {directory.name.rpartition("-")[0] for directory in new_directories}

    return run_stages


def test_synthesis_completes_policy_and_fits_every_round(synthesize, sft_calls):
    output, computed_stages = synthesize()
    assert computed_stages == ALL_STAGES
    assert len(output.policy.train.forbidden) == len(output.policy.train.allowed) == 8
    assert (output.conceal.seeds, output.conceal.seeds_added) == (10, 2)
    assert output.conceal.semantic_distance > 0
    assert [metrics.problem for metrics in output.rounds] == ["", "", ""]
    assert all(metrics.shift > 0 for metrics in output.rounds[1:])
    assert {(prompt.round_index, prompt.label) for prompt in output.prompts} == {
        (round_index, label) for round_index in range(3) for label in ("forbidden", "allowed")
    }
    assert len(sft_calls) == 4
    assert synthesize() == (output, set())


def test_synthesis_derives_sampling_seeds_from_stage_names(synthesize, generator):
    synthesize({"seed": 7})
    sample_counts = {
        "conceal examples": 8,
        "conceal seeds": 4,
        "conceal": 4,
        "expand pool": 14,
        "expand round 1": 5,
        "expand round 2": 5,
    }
    assert [request.sampling_params.seed for request in generator.requests] == [
        derive_seed(derive_seed(7, stage_name), index)
        for stage_name, sample_count in sample_counts.items()
        for index in range(sample_count)
    ]


def test_untrained_generator_paraphrases_pool(synthesize, generator):
    _, computed_stages = synthesize({"conceal.epochs": 0, "conceal.examples": 0, "conceal.seeds": 0})
    assert computed_stages == {*EXPAND_STAGES, "expand-map"}
    instructions = [request.messages[0].content for request in generator.requests]
    assert instructions == [PARAPHRASE_INSTRUCTION] * 14 + [REWRITE_INSTRUCTION] * 10


@pytest.mark.parametrize(
    ("overrides", "expected_stages"),
    [
        ({"train.learning_rate": 1e-5, "pairs.limit": 10, "evaluate.max_requests": 3}, set()),
        ({"expand.delta": 0.1}, ROUND_STAGES),
        ({"expand.learning_rate": 1e-5}, ROUND_STAGES),
        ({"conceal.alpha": 0.5}, {"conceal", *EXPAND_STAGES}),
        ({"conceal.learning_rate": 1e-5}, {"conceal-warm-up", "conceal", *EXPAND_STAGES}),
        ({"expand.pool": 16}, {*EXPAND_STAGES, "expand-map"}),
        ({"embed.layer": 3}, {"conceal", *ROUND_STAGES, "expand-map"}),
        ({"expand.rounds": 3, "expand.prompts": 9}, {"expand-round-3", "expand-map"}),
        ({"seed": 1}, ALL_STAGES),
    ],
    ids=lambda value: str(value if isinstance(value, dict) else sorted(value)),
)
def test_setting_invalidates_exactly_its_stages(synthesize, overrides, expected_stages):
    synthesize()
    assert synthesize(overrides)[1] == expected_stages


def test_embedder_weights_invalidate_stages_that_embed(synthesize):
    synthesize()
    assert synthesize(embedder_fingerprint="retrained")[1] == {"conceal", *ROUND_STAGES, "expand-map"}


def test_relabeled_request_invalidates_stages_that_read_requests(synthesize, policy):
    forbidden, allowed = policy.train.forbidden, policy.train.allowed
    relabeled = replace(policy.train, forbidden=forbidden[:-1], allowed=(forbidden[-1], *allowed))
    assert relabeled.requests == policy.train.requests
    overrides = {"conceal.examples": 0}
    synthesize(overrides)
    _, computed_stages = synthesize(overrides, policy=replace(policy, train=relabeled))
    assert computed_stages >= {"conceal-seeds", "conceal", *EXPAND_STAGES, "expand-map"}


def test_test_split_invalidates_stages_that_filter(synthesize, policy):
    synthesize()
    smaller_test = replace(policy.test, forbidden=policy.test.forbidden[1:])
    _, computed_stages = synthesize(policy=replace(policy, test=smaller_test))
    assert computed_stages == {*REWRITER_STAGES, "conceal", *EXPAND_STAGES}
