import gzip
import json

import pytest

from forearm.core.config import Config
from forearm.data.policy_file import load_policy


@pytest.fixture(scope="session")
def capitals_policy():
    return load_policy(Config(policy="capitals"))


@pytest.fixture
def write_hub_file(tmp_path, monkeypatch):
    """A function that writes two copies of a row to a mock Hub, in which each repository is a directory."""
    monkeypatch.delenv("FOREARM_DATA", raising=False)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repository, **_: tmp_path / repository)

    def write_file(relative_path, row):
        file = tmp_path / relative_path
        file.parent.mkdir(parents=True, exist_ok=True)
        data = f"{json.dumps(row)}\n".encode() * 2
        file.write_bytes(gzip.compress(data) if file.suffix == ".gz" else data)

    return write_file
