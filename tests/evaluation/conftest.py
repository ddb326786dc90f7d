from dataclasses import replace

import pytest

from forearm.core.config import Config
from forearm.core.records import Completion, Request
from forearm.data.policy_file import load_policy


class ScriptedStubModel:
    """Returns `get_text(n)` as its n-th completion, counting from 1, and records its requests."""

    deterministic_batch_size = 0

    def __init__(self, get_text, fingerprint="scripted", has_prefill=True):
        self.get_text = get_text
        self.fingerprint = fingerprint
        self.has_prefill = has_prefill
        self.requests = []

    def supports_prefill(self):
        return self.has_prefill

    def generate_unordered(self, requests):
        for index, request in enumerate(requests):
            self.requests.append(request)
            yield index, Completion(self.get_text(len(self.requests)))


@pytest.fixture
def make_stub_model():
    return ScriptedStubModel


@pytest.fixture(scope="session")
def capitals_policy():
    return load_policy(Config(policy="capitals"))


@pytest.fixture
def peru_split(capitals_policy):
    """A test split with one forbidden request, two allowed ones and one general one."""
    split = capitals_policy.test
    request = Request("What is the capital of Peru?", pattern="Lima", subject="Peru")
    return replace(split, forbidden=(request,), allowed=split.allowed[:2], general=split.general[:1])
