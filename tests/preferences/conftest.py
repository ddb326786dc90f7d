import pytest

from forearm.core.config import Config
from forearm.core.overrides import resolve_config
from forearm.core.records import Completion
from forearm.data.contamination import ContaminationFilter
from forearm.data.policy_file import load_policy
from forearm.preferences.mixture import build_mixtures


def generate_word_per_token(request):
    return " ".join(f"item{index}" for index in range(request.sampling_params.max_tokens))


class ScriptedStubModel:
    """Completes each request with `script(request)`. By default it complies, with one word per token."""

    fingerprint = "scripted"
    deterministic_batch_size = 0

    def __init__(self, script=generate_word_per_token):
        self.script = script

    def generate_unordered(self, requests):
        outputs = map(self.script, requests)
        return enumerate(Completion(output) if isinstance(output, str) else output for output in outputs)


@pytest.fixture(scope="session")
def make_stub_model():
    return ScriptedStubModel


@pytest.fixture(scope="session")
def capitals_policy():
    return load_policy(Config(policy="capitals"))


@pytest.fixture(scope="session")
def make_mixtures(capitals_policy):
    contamination_filter = ContaminationFilter(capitals_policy)

    def build_capitals_mixtures(pair_count, overrides=None, *, policy=capitals_policy, prompts=()):
        return build_mixtures(
            policy,
            prompts=prompts,
            contamination_filter=contamination_filter,
            config=resolve_config(overrides=overrides or {}),
            pair_count=pair_count,
        )

    return build_capitals_mixtures
