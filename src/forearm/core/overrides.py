"""Resolving a `Config` from the defaults, a policy, a preset, a recipe, a file and explicit overrides."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.files import read_toml
from forearm.core.presets import PAPER_AT_FULL, PRESETS, RECIPES

Overrides = Mapping[str, object]
"""Values by dotted setting key."""


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested tables under dotted keys."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten_table(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


DEFAULTS = dict(flatten_table(msgspec.to_builtins(Config())))

CREDENTIAL_URL_PATTERN = re.compile(r"[a-z]://(?:[^/#]*@|[^#]*\?)", re.IGNORECASE)

MIN_SNAPSHOT_FRACTION = 0.75
"""The fraction of all keys from which a file is a run's snapshot. Earlier releases wrote fewer keys."""
LEGACY_SNAPSHOT_VALUES: Overrides = {"train.max_capability_loss": 0.0}
"""The values that repeat the training of a run whose snapshot predates these keys."""


@dataclass(frozen=True)
class SizeDefaults:
    values: Overrides = field(default_factory=dict)
    """Implied by the size of the command's model."""
    snapshot_values: Overrides = field(default_factory=dict)
    """Implied by the size of the model in the configuration file, if that is a run's snapshot."""


def _is_snapshot(file_values: Overrides) -> bool:
    return len(file_values) >= MIN_SNAPSHOT_FRACTION * len(DEFAULTS)


def read_snapshot(file: Path) -> Config | None:
    """Return the configuration in `file` if it is a valid snapshot of a run, and None otherwise."""
    try:
        return resolve_config(file) if _is_snapshot(dict(flatten_table(read_toml(file)))) else None
    except InputError:  # an override can replace the invalid value
        return None


def resolve_config(
    file: str | Path | None = None,
    overrides: Overrides | None = None,
    *,
    policy_defaults: Overrides | None = None,
    size_defaults: SizeDefaults | None = None,
    command_defaults: Overrides | None = None,
    learning_rate_factor: float = 1.0,
) -> Config:
    """Apply `policy_defaults`, `size_defaults`, the preset, the recipe, `command_defaults`, `file` and
    `overrides`, in that order. `learning_rate_factor` multiplies `train.learning_rate` unless it is explicit.
    """
    policy_values = dict(flatten_table(policy_defaults or {}))
    size_defaults = size_defaults or SizeDefaults()

    def get_implied_values(values: Overrides, size_values: Overrides) -> dict[str, object]:
        preset, recipe = str(values.get("preset")), str(values.get("recipe"))
        paper = PAPER_AT_FULL if (preset, recipe) == ("full", "paper") else {}
        implied_values = (
            policy_values
            | {**size_values}
            | PRESETS.get(preset, {})
            | RECIPES.get(recipe, {})
            | paper
            | {**(command_defaults or {})}
        )
        learning_rate = (DEFAULTS | implied_values)["train.learning_rate"]
        if isinstance(learning_rate, int | float):
            implied_values["train.learning_rate"] = learning_rate_factor * learning_rate
        return implied_values

    file_values = dict(flatten_table(read_toml(Path(file)))) if file else {}
    # A run's config.toml lists every key, so only its values that differ from the implied ones were chosen.
    # The others must follow a new model, preset or recipe. In any other file, every value is explicit.
    if _is_snapshot(file_values):
        file_values = {**LEGACY_SNAPSHOT_VALUES, **file_values}
        implied = DEFAULTS | get_implied_values(file_values, size_defaults.snapshot_values)
        implied = msgspec.json.decode(msgspec.json.encode(implied))
        file_values = {key: value for key, value in file_values.items() if value != implied.get(key)}
    explicit_values = file_values | dict(flatten_table(overrides or {}))

    nested: dict[str, Any] = {}
    for key, value in (get_implied_values(explicit_values, size_defaults.values) | explicit_values).items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = _parse_value(key, value)
    try:
        return msgspec.convert(nested, Config, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"Invalid setting: {str(error).replace('`$.', '`')}.") from error


def check_no_credentials(config: Config) -> None:
    """Reject a URL with a password or a query in any setting, used or not, because a run stores them all."""
    for key, value in flatten_table(msgspec.to_builtins(config)):
        if any(
            CREDENTIAL_URL_PATTERN.search(str(item))
            for item in (value if isinstance(value, tuple) else [value])
        ):
            raise InputError(
                f"The URL in the setting {key} contains credentials or a query, and every setting is "
                "stored in the run. Remove them, and set FOREARM_API_KEY."
            )


def _parse_value(key: str, value: object) -> object:
    """Validate `key`, and parse the string forms of a value that a command line allows."""
    if key not in DEFAULTS:
        matches = difflib.get_close_matches(key, DEFAULTS, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else "docs/reference.md lists the settings."
        raise InputError(f"Unknown setting {key}. {hint}")
    if isinstance(value, Path):
        return str(value)
    if not isinstance(value, str):
        return value
    try:
        value = tomllib.loads(f"v = {value}")["v"] if value.startswith(("[", '"')) else value
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"Invalid setting {key}: {error}.") from error
    if isinstance(value, str) and isinstance(DEFAULTS[key], tuple):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value
