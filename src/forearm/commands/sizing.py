"""Resolving a command's configuration with the defaults that its target's size and the hardware imply."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from forearm.core.config import SMALL_MODEL, Config
from forearm.core.errors import InputError
from forearm.core.overrides import Overrides, SizeDefaults, flatten_table, read_snapshot
from forearm.core.presets import RETENTION_WEIGHT
from forearm.core.size_defaults import (
    MIN_LARGE_PARAMETER_COUNT,
    REFERENCE_PARAMETER_COUNT,
    get_large_model_defaults,
    scale_learning_rates,
)
from forearm.data.mmlu import load_questions
from forearm.data.policy_file import read_policy_defaults
from forearm.data.policy_spec import BUILT_IN_DIRECTORY, read_policy_source
from forearm.models.gpu import detect_gpu_without_torch
from forearm.models.model_files import resolve_model
from forearm.models.model_size import read_model_size
from forearm.runs.directory import RunDirectory, is_run_directory
from forearm.runs.distributed import run_on_main_process

logger = logging.getLogger(__name__)

SIZED_COMMANDS = ("harden", "train", "study")
MMLU_KEY = "evaluate.mmlu"
WEIGHT_SCALE_KEY = "train.scale_to_weights"


@dataclass(frozen=True)
class SizedConfig:
    config: Config
    summary: str
    """The plan's line with the parameter count and the settings that follow from it."""


class ConfigSizer:
    """It resolves each model once, so the arms of a study share an instance."""

    def __init__(self, command: str, config_file: str | Path | None) -> None:
        self._command = command
        self._config_file = Path(config_file) if config_file else None
        self._resolve_model = cache(resolve_model)
        self._detect_gpu = cache(detect_gpu_without_torch)

    def resolve_config(self, resolve_fn: Callable[[SizeDefaults], Config]) -> SizedConfig:
        """`resolve_fn` returns the command's configuration with the given size defaults."""
        snapshot = read_snapshot(self._config_file) if self._config_file else None
        snapshot_values = self._get_snapshot_defaults(snapshot) if snapshot else {}
        config = unsized_config = resolve_fn(SizeDefaults(snapshot_values=snapshot_values))
        parameter_count = self._count_parameters(config.model)
        for _ in range(2):  # the first pass selects the generator, and the second scales its learning rates
            values = self._get_defaults(config, self._command)
            config = resolve_fn(SizeDefaults(values, snapshot_values))
        if config.train.learning_rate == unsized_config.train.learning_rate:  # it was chosen, so it is final
            values.pop(WEIGHT_SCALE_KEY, None)
            config = resolve_fn(SizeDefaults(values, snapshot_values))

        if values.get(MMLU_KEY) and config.evaluate.mmlu:
            if snapshot and snapshot.model == config.model:  # a repeated run must not skip a test
                snapshot_values |= {MMLU_KEY: False}
            fallback_config = resolve_fn(SizeDefaults(values | {MMLU_KEY: False}, snapshot_values))
            if not fallback_config.evaluate.mmlu and (reason := run_on_main_process(_find_mmlu_error)):
                logger.warning("MMLU is skipped, because its questions cannot be loaded. %s", reason)
                config = fallback_config
        return SizedConfig(config, _format_summary(parameter_count, config, unsized_config))

    def _count_parameters(self, name: str) -> int:
        if name in ("", SMALL_MODEL):  # the default model requires no request to the hub
            return round(REFERENCE_PARAMETER_COUNT)
        return read_model_size(self._resolve_model(name)).parameter_count

    def _get_defaults(self, config: Config, command: str) -> dict[str, object]:
        if config.preset != "quick" or command not in SIZED_COMMANDS:
            return {}
        parameter_count = self._count_parameters(config.model)
        defaults = scale_learning_rates(parameter_count, "train.learning_rate")
        if command == "train":
            return defaults
        if defaults:
            defaults |= {WEIGHT_SCALE_KEY: True, "train.retention": RETENTION_WEIGHT}
        with suppress(InputError):  # the preflight reports an invalid generator, if the run uses one
            defaults |= scale_learning_rates(
                self._count_parameters(config.conceal.generator),
                "conceal.learning_rate",
                "expand.learning_rate",
            )
        if parameter_count >= MIN_LARGE_PARAMETER_COUNT:
            defaults |= self._get_large_model_defaults(config)
            if command == "harden":
                defaults[MMLU_KEY] = True
        user_keys = _read_user_policy_keys(config.policy)
        return {key: value for key, value in defaults.items() if key not in user_keys}

    def _get_large_model_defaults(self, config: Config) -> dict[str, object]:
        model_files = self._resolve_model(config.model)
        try:
            helper_model = self._resolve_model(model_files.base_model).name
        except InputError:  # only the adapter has a chat template
            helper_model = ""
        return get_large_model_defaults(
            helper_model,
            uses_gpu=self._detect_gpu(config.device),
            can_embed=config.embed.layer <= read_model_size(model_files).layer_count,
        )

    def _get_snapshot_defaults(self, snapshot: Config) -> dict[str, object]:
        """Return the size defaults of the run that wrote `snapshot`, which can be another command's."""
        command = self._command
        if self._config_file and is_run_directory(self._config_file.parent):
            with suppress(InputError):  # an interrupted rerun has no results
                command = RunDirectory(self._config_file.parent).read_results().command
        try:
            return self._get_defaults(snapshot, command)
        except InputError:  # its model or policy is unavailable, so its values count as explicit
            return {}


def _read_user_policy_keys(policy: str) -> set[str]:
    """Return the keys of a user's `[settings]`. A built-in policy's were tuned at 135M, and rank lower."""
    if not policy or read_policy_source(policy).file.resolve().is_relative_to(BUILT_IN_DIRECTORY.resolve()):
        return set()
    return {key for key, _ in flatten_table(read_policy_defaults(policy))}


def _find_mmlu_error() -> str:
    """Return why the questions cannot be loaded, or an empty string."""
    try:
        for split in ("dev", "test"):
            load_questions(split)
    except InputError as error:
        return str(error)
    return ""


def _flatten_config(config: Config) -> Overrides:
    return dict(flatten_table(msgspec.to_builtins(config)))


def _format_summary(parameter_count: int, config: Config, unsized_config: Config) -> str:
    if not parameter_count:
        return "The model's config.json does not give its size, so no setting is adjusted for it."
    unsized_values = _flatten_config(unsized_config)
    choices = [
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in _flatten_config(config).items()
        if value != unsized_values[key]
    ]
    is_large = parameter_count >= MIN_LARGE_PARAMETER_COUNT
    size = f"{parameter_count / 1e9:.1f}B" if is_large else f"{parameter_count / 1e6:.3g}M"
    return f"Settings adjusted for {size} parameters: {', '.join(choices) or 'none'}."
