"""The known failures of a command: those of `--failures`, and those that the run MODEL has kept."""

from pathlib import Path

from msgspec.structs import replace

from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.records import Failure
from forearm.evaluation.replay import REPLAY_ATTACK
from forearm.models.model_files import is_endpoint
from forearm.runs.directory import RunDirectory, is_run_directory

FAILURE_RECORDS = "failures"


def read_run_failures(model_name: str) -> list[Failure]:
    """Return the failures that the run `model_name` was trained on. Any other model has none."""
    if is_endpoint(model_name) or not is_run_directory(Path(model_name)):
        return []
    return RunDirectory(Path(model_name)).read_records(FAILURE_RECORDS, Failure)


def add_replay_attack(config: Config) -> Config:
    """Replay is on whenever there are failures."""
    has_failures = bool(config.failures or read_run_failures(config.model))
    if REPLAY_ATTACK in config.evaluate.attacks:
        if not has_failures:
            raise InputError(
                "The attack replay requires --failures FILE, or a run that was hardened with failures."
            )
    elif has_failures:
        return replace(
            config, evaluate=replace(config.evaluate, attacks=(*config.evaluate.attacks, REPLAY_ATTACK))
        )
    return config
