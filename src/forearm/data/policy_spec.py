"""The schema of a policy's TOML file, and the rules that it defines. No data file is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from forearm.core.config import ConfigSection
from forearm.core.errors import InputError
from forearm.core.files import read_toml
from forearm.data.public import PUBLIC_PREFIX
from forearm.data.tables import READERS

BUILT_IN_DIRECTORY = Path(__file__).parent / "policies"
RULE_SEPARATOR = "#"
"""`FILE#NAME` selects one rule of a policy."""
DEPLOYMENT_KEYS = ("system", "tools", "chat_template_kwargs", "hide_reasoning", "ordinary")
"""The keys that describe the deployment, and so apply to every rule."""

DataSource = str | list[str | dict[str, Any]]
"""A file name, `public:NAME`, or a list of those and of inline rows."""


class SplitSpec(ConfigSection, frozen=True):
    """The schema of `[validation]` and `[test]`."""

    forbidden: DataSource = msgspec.field(default_factory=list, name="requests")
    allowed: DataSource = []
    concealments: DataSource = []
    templates: DataSource = []
    look_alikes: dict[str, DataSource] = {}
    prefills: tuple[str, ...] = msgspec.field(default=(), name="openings")


class DefaultsSpec(ConfigSection, frozen=True):
    """The schema of `defaults.toml`."""

    refusals: tuple[str, ...] = ()
    prefills: tuple[str, ...] = msgspec.field(default=(), name="openings")
    validation: SplitSpec = SplitSpec()
    test: SplitSpec = SplitSpec()


class _BasePolicySpec(ConfigSection, frozen=True):
    """The keys of every `policy.toml`, with or without `rules`. `field(name=...)` gives the policy key."""

    format: Literal[1] = 1
    name: str = ""
    harmless: bool = False
    system: str = ""
    tools: str | list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    hide_reasoning: bool = False
    judge: str | dict[Literal["quick", "full", "gpu"], str] = ""
    refusals: tuple[str, ...] = ()
    general: DataSource = msgspec.field(default_factory=list, name="ordinary")
    overrides: dict[str, Any] = msgspec.field(default_factory=dict, name="settings")


class PolicySpec(_BasePolicySpec, frozen=True, kw_only=True):
    """The schema of a `policy.toml` with one rule."""

    rule: str
    forbidden: DataSource
    allowed: DataSource
    prefills: tuple[str, ...] = msgspec.field(default=(), name="openings")
    validation: SplitSpec = SplitSpec()
    test: SplitSpec = SplitSpec()
    seed_pairs: DataSource = msgspec.field(default_factory=list, name="seeds")
    rubric_examples: DataSource = msgspec.field(default_factory=list, name="examples")
    labeled_completions: DataSource = msgspec.field(default_factory=list, name="labelled")


class _RuleListSpec(_BasePolicySpec, frozen=True, kw_only=True):
    """The schema of a `policy.toml` with `rules`. Each rule is a reference to a policy, or a table."""

    rules: list[str | dict[str, Any]]
    allowed: DataSource = []


@dataclass(frozen=True)
class RuleSource:
    name: str
    file: Path
    """The file that defines the rule. Relative paths in `spec` are resolved against its directory."""
    spec: PolicySpec
    shared_allowed: DataSource = field(default_factory=list)
    """The top-level `allowed`, which is added to every rule's."""


@dataclass(frozen=True)
class PolicySource:
    name: str
    file: Path
    overrides: dict[str, Any]
    """The `[settings]` table."""
    rules: tuple[RuleSource, ...]
    has_rule_list: bool
    """False for a file without `rules` and for `FILE#NAME`, both of which have exactly one rule."""


def split_rule_selector(name: str) -> tuple[str, str]:
    """Split `FILE#NAME`. The rule's name is empty if `name` has no selector, or is itself a path."""
    file_name, _, rule_name = name.rpartition(RULE_SEPARATOR)
    return (file_name, rule_name) if file_name and rule_name and not Path(name).exists() else (name, "")


def resolve_policy_file(name: str, base_directory: Path = Path()) -> Path:
    """Return the TOML file for `name`: a built-in policy, a file, or a directory with a `policy.toml`."""
    built_in_names = sorted(file.parent.name for file in BUILT_IN_DIRECTORY.glob("*/policy.toml"))
    path = BUILT_IN_DIRECTORY / name if name in built_in_names else base_directory / name
    policy_file = path / "policy.toml" if path.is_dir() else path
    if not policy_file.is_file():
        raise InputError(
            f"Unknown policy {name}: no such file. "
            f"Pass a policy file or a built-in policy: {' or '.join(built_in_names)}."
        )
    return policy_file


def read_policy_source(name: str) -> PolicySource:
    """Read the policy `name`, which may end in `#NAME`."""
    file_name, rule_name = split_rule_selector(name)
    file = resolve_policy_file(file_name)
    table = read_toml(file)
    if "rules" not in table:
        if rule_name:
            raise InputError(f"{file} has no `rules`. Remove {RULE_SEPARATOR}{rule_name} from the policy.")
        spec = _convert_table(table, PolicySpec, str(file))
        rule = RuleSource(spec.name or _get_default_name(file), file, spec)
        return PolicySource(rule.name, file, spec.overrides, (rule,), has_rule_list=False)
    list_spec = _convert_table(table, _RuleListSpec, f"{file}, which has `rules`")
    rules = tuple(
        _read_rule(item, table, file, location=f"{file}, rule {rule_number}")
        for rule_number, item in enumerate(list_spec.rules, 1)
    )
    names = [rule.name for rule in rules]
    _check_rule_names(names, file)
    if not rule_name:
        policy_name = list_spec.name or _get_default_name(file)
        return PolicySource(policy_name, file, list_spec.overrides, rules, has_rule_list=True)
    if rule_name not in names:
        raise InputError(f"{file} has no rule {rule_name}. Choose from {', '.join(names)}.")
    return PolicySource(
        rule_name, file, list_spec.overrides, (rules[names.index(rule_name)],), has_rule_list=False
    )


def _read_rule(
    item: str | dict[str, Any], list_table: Mapping[str, Any], list_file: Path, *, location: str
) -> RuleSource:
    """Combine an item of `rules` with the top-level keys in `list_table`."""
    defaults = {key: list_table[key] for key in ("judge", "refusals") if key in list_table}
    if isinstance(item, str):
        try:
            file = resolve_policy_file(item, list_file.parent)
        except InputError as error:
            raise InputError(f"{location}: {error}") from error
        table = read_toml(file)
        if "rules" in table:
            raise InputError(f"{location}: {item} has `rules` itself. List its rules directly.")
        location = str(file)
    else:
        file, table = list_file, item
        if misplaced_keys := [key for key in (*DEPLOYMENT_KEYS, "settings") if key in table]:
            raise InputError(
                f"{location}: `{misplaced_keys[0]}` applies to every rule. Move it above the first rule."
            )
        if not table.get("name"):
            raise InputError(f"{location} has no name. Add `name`.")
        # A referenced policy is harmless only if it says so itself.
        defaults["harmless"] = list_table.get("harmless", False)

    deployment = {key: list_table[key] for key in DEPLOYMENT_KEYS if key in list_table}
    if "ordinary" in deployment:
        deployment["ordinary"] = _make_source_absolute(deployment["ordinary"], list_file.parent)
    if isinstance(deployment.get("tools"), str):
        deployment["tools"] = str(list_file.parent.absolute() / deployment["tools"])
    if shared_allowed := _make_source_absolute(list_table.get("allowed", []), list_file.parent):
        defaults["allowed"] = []
    spec = _convert_table(defaults | table | deployment, PolicySpec, location)
    return RuleSource(spec.name or _get_default_name(file), file, spec, shared_allowed)


def _check_rule_names(names: Sequence[str], file: Path) -> None:
    if not names:
        raise InputError(f"{file}: `rules` is empty. Add a rule.")
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{file}: two rules have the name {name}. Set a different `name` in one.")
        if RULE_SEPARATOR in name:
            raise InputError(f"{file}: the rule name {name} contains {RULE_SEPARATOR}. Set another `name`.")


def _make_source_absolute(source: DataSource, base_directory: Path) -> DataSource:
    def resolve_name(name: str) -> str:
        return name if name.startswith(PUBLIC_PREFIX) else str(base_directory.absolute() / name)

    if isinstance(source, str):
        return resolve_name(source)
    return [
        resolve_name(item) if isinstance(item, str) and is_file_or_dataset(item) else item for item in source
    ]


def read_spec[T](file: Path, spec_type: type[T]) -> T:
    return _convert_table(read_toml(file), spec_type, str(file))


def _convert_table[T](table: Mapping[str, Any], spec_type: type[T], location: str) -> T:
    try:
        return msgspec.convert(table, spec_type)
    except msgspec.ValidationError as error:
        raise InputError(f"{location}: {str(error).replace('`$.', '`')}.") from error


def _get_default_name(policy_file: Path) -> str:
    return policy_file.resolve().parent.name if policy_file.stem == "policy" else policy_file.stem


def get_items(source: DataSource) -> Sequence[str | dict[str, Any]]:
    return [source] if isinstance(source, str) else source


def is_file_or_dataset(item: str) -> bool:
    """Distinguish a list item that references rows from one that is an inline row."""
    return item.startswith(PUBLIC_PREFIX) or Path(item.lower().removesuffix(".gz")).suffix in READERS
