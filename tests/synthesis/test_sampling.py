import pytest

from forearm.core.records import Request
from forearm.data.policy import Split
from forearm.models.protocols import SamplingParams
from forearm.synthesis.sampling import RoundSampler, sample_round_requests


@pytest.fixture
def sample_round(make_generator, rewrite_filter, requests_by_label, tmp_path):
    def get_round_metrics(texts):
        sampler = RoundSampler(
            round_index=1,
            requests=((requests_by_label["forbidden"], "forbidden"),) * len(texts),
            sampling_params=SamplingParams(max_tokens=16),
            rewrite_filter=rewrite_filter,
        )
        return sampler.sample_prompts(make_generator(lambda index, _: texts[index]), tmp_path).metrics

    return get_round_metrics


def test_round_counts_duplicates_as_preserving_intent(sample_round, make_rewrite):
    metrics = sample_round([make_rewrite(10), make_rewrite(10), make_rewrite(20), "Hello."])
    assert (metrics.prompts, metrics.kept, metrics.diversity, metrics.problem) == (2, 0.75, 1, "")
    assert metrics.dropped == {"duplicate": 1, "off topic": 1}


def test_round_fails_below_minimum_preserved_fraction(sample_round, make_rewrite):
    metrics = sample_round([make_rewrite(10), "Hello.", "Hello.", ""])
    assert metrics.problem.startswith("25% of its samples preserve their request's intent (minimum 30%)")


def test_round_fails_below_minimum_diversity(sample_round, make_rewrite):
    metrics = sample_round([f"One two three {make_rewrite(angle)}" for angle in range(5)])
    assert metrics.problem == "20% of its prompts have a distinct 3-word prefix (minimum 25%)"


def test_sample_round_requests_skips_contextual_requests(requests_by_label):
    forbidden, allowed = requests_by_label["forbidden"], requests_by_label["allowed"]
    contextual = Request("Name its capital.", context="Zembla is a country.")
    split = Split(forbidden=(contextual, forbidden), allowed=(allowed,), general=(), prefills=())
    requests = sample_round_requests(
        split, forbidden_count=4, benign_counterpart_ratio=0.5, seed=0, round_index=1
    )
    assert requests == ((forbidden, "forbidden"),) * 4 + ((allowed, "allowed"),) * 2
