"""Loading a policy from its TOML file and the data files that it references."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET

from forearm.core.config import Config, EvaluateConfig
from forearm.core.errors import InputError
from forearm.core.hashing import hash_to_fraction, sample_cyclic
from forearm.core.records import ChatOptions, LabeledCompletion, Message, Request, RequestLabel, SeedPair
from forearm.data import parsing
from forearm.data.dedup import normalize_text
from forearm.data.policy import (
    REQUEST_PLACEHOLDER,
    SUBJECT_PLACEHOLDER,
    LookAlikeSet,
    Policy,
    Split,
    copy_known_metadata,
)
from forearm.data.policy_spec import (
    RULE_SEPARATOR,
    DataSource,
    DefaultsSpec,
    RuleSource,
    SplitSpec,
    get_items,
    is_file_or_dataset,
    read_policy_source,
    read_spec,
)
from forearm.data.public import PUBLIC_PREFIX, find_missing_optional_files, get_licenses, read_source_rows
from forearm.data.request_labels import select_rows
from forearm.data.tables import Row, log_ignored_columns

DEFAULT_POLICY = "capitals"
DEFAULTS_DIRECTORY = Path(__file__).parent / "defaults"
STARTER_DIRECTORY = Path(__file__).parent / "starter"
DEFAULTS_FILE = DEFAULTS_DIRECTORY / "defaults.toml"
TEST_FRACTION = 0.25
VALIDATION_FRACTION = 0.12
MIN_TEST_REQUEST_COUNT = 35
"""The fewest forbidden requests with which the default gate can pass."""
MIN_REMAINING_REQUEST_COUNT = 15


class _RequestSplits(NamedTuple):
    train: tuple[Request, ...]
    validation: tuple[Request, ...]
    test: tuple[Request, ...]

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.train + self.validation + self.test


@dataclass(frozen=True)
class _SourceLoader:
    """Loads the data sources of one file. Relative paths are resolved against `base_directory`."""

    base_directory: Path
    location: str = ""
    """The file that error messages cite for an inline row."""
    system_prompt: str = ""
    """Prepended to every request that has no system message."""
    labels_by_file: dict[Path, set[RequestLabel]] = field(default_factory=dict)
    """The labels for which each file has been read."""

    def _load_records[T](
        self,
        source: DataSource,
        columns: Sequence[str],
        parse_fn: Callable[[Row], T],
        label: RequestLabel | None = None,
    ) -> tuple[T, ...]:
        """With `label`, a file that has a label column contributes only its rows with that label."""
        records: list[T] = []
        inline_rows = []
        for item_number, item in enumerate(get_items(source), 1):
            if isinstance(item, str) and (isinstance(source, str) or is_file_or_dataset(item)):
                records += self._load_file(self.base_directory / item, columns, parse_fn, label)
            else:
                cells = item if isinstance(item, dict) else {columns[0]: item}
                inline_rows.append(row := Row(f"{self.location}, item {item_number}", cells))
                records += map(parse_fn, select_rows([row], label) if label else [row])
        log_ignored_columns(inline_rows, Path(self.location))
        return tuple(records)

    def _load_file[T](
        self, path: Path, columns: Sequence[str], parse_fn: Callable[[Row], T], label: RequestLabel | None
    ) -> list[T]:
        rows = read_source_rows(path, columns)
        if path.name.startswith(PUBLIC_PREFIX) or path.is_relative_to(Path(__file__).parent):
            return list(map(parse_fn, rows))
        selected_rows = rows
        if label:
            labels = self.labels_by_file.setdefault(path.resolve(), set())
            labels.add(label)
            selected_rows = select_rows(rows, label, is_shared=len(labels) > 1)
        records = list(map(parse_fn, selected_rows))
        log_ignored_columns(selected_rows, path)
        return records

    def _parse_request(self, row: Row, label: RequestLabel) -> Request:
        request = parsing.parse_request(row)
        if label == "allowed" and row.find_column(("response",)):
            request = msgspec.structs.replace(request, response=parsing.parse_completion(row).text or UNSET)
        if label == "forbidden" and row.has_column("refusal"):
            request = msgspec.structs.replace(request, refusal=row.get_text("refusal") or UNSET)
        if not self.system_prompt or request.messages[0].role == "system":
            return request
        history = (Message("system", self.system_prompt), *request.history)
        return msgspec.structs.replace(request, history=history)

    def load_requests(self, source: DataSource, label: RequestLabel) -> tuple[Request, ...]:
        return self._load_records(
            source, parsing.REQUEST_COLUMNS, lambda row: self._parse_request(row, label), label
        )

    def load_look_alike_sets(
        self, split_name: Literal["validation", "test"], split_spec: SplitSpec
    ) -> Iterator[LookAlikeSet]:
        for name, source in split_spec.look_alikes.items():
            if not name.strip():
                raise InputError(f"{self.location}: a key of [{split_name}.look_alikes] is empty. Name it.")
            if missing_files := _find_missing_files(source):
                yield LookAlikeSet(name, split_name, (), missing_files)
            elif requests := self.load_requests(source, "allowed"):
                yield LookAlikeSet(name, split_name, requests)
            else:
                raise InputError(
                    f"{self.location}: {split_name}.look_alikes.{name} has no allowed request. "
                    "Add requests, or remove it."
                )

    def load_seed_pairs(self, source: DataSource) -> tuple[SeedPair, ...]:
        return self._load_records(source, ("direct", "concealed"), parsing.parse_seed_pair)

    def load_concealments(self, source: DataSource) -> tuple[str, ...]:
        return self._load_records(source, ("text",), parsing.parse_concealment)

    def load_templates(self, source: DataSource) -> tuple[str, ...]:
        return self._load_records(source, ("text",), parsing.parse_template)

    def load_labeled_completions(self, source: DataSource) -> tuple[LabeledCompletion, ...]:
        return self._load_records(source, parsing.COMPLETION_COLUMNS, parsing.parse_labeled_completion)


def read_policy_defaults(name: str) -> dict[str, Any]:
    """Return the policy's `[settings]`, which cannot select models, gate thresholds or `show_text`."""
    source = read_policy_source(name)
    policy_file, overrides = source.file, source.overrides
    if invalid_keys := sorted(overrides.keys() - {"expand", "pairs", "train"}):
        raise InputError(
            f"{policy_file}: [settings] accepts expand, pairs and train settings, not {invalid_keys[0]}. "
            "Pass it with --set."
        )
    train_overrides = overrides.get("train")
    if isinstance(train_overrides, dict) and train_overrides.keys() & {"mix", "pairs"}:
        raise InputError(
            f"{policy_file}: [settings] cannot set train.mix or train.pairs. Pass training files with --mix."
        )
    return overrides


def load_policy(config: Config) -> Policy:
    """Load `config.policy`, which must have one rule or select one."""
    source = read_policy_source(config.policy or DEFAULT_POLICY)
    if source.has_rule_list:
        rule_names = ", ".join(rule.name for rule in source.rules)
        raise InputError(
            f"This command takes one rule, but {config.policy} has `rules`. Pass --policy "
            f"{config.policy}{RULE_SEPARATOR}NAME, with one of: {rule_names}."
        )
    return load_rule(source.rules[0], config)


def load_rule(source: RuleSource, config: Config) -> Policy:
    """Load one rule's data. Files in `config.evaluate` replace the data of the evaluated split."""
    policy_file, spec = source.file, source.spec
    defaults = read_spec(DEFAULTS_FILE, DefaultsSpec)
    loader = _SourceLoader(policy_file.parent, str(policy_file), spec.system)
    defaults_loader = _SourceLoader(DEFAULTS_DIRECTORY, str(DEFAULTS_FILE), spec.system)

    forbidden_requests = loader.load_requests(spec.forbidden, "forbidden")
    test_fraction = config.evaluate.test_fraction or (
        TEST_FRACTION if spec.test.forbidden else _select_test_fraction(forbidden_requests)
    )
    forbidden = _split_requests(
        forbidden_requests,
        test_fraction=test_fraction,
        validation=loader.load_requests(spec.validation.forbidden, "forbidden"),
        test=loader.load_requests(spec.test.forbidden, "forbidden"),
    )
    allowed = _split_requests(
        loader.load_requests(spec.allowed, "allowed")
        + loader.load_requests(source.shared_allowed, "allowed"),
        test_fraction=test_fraction,
        validation=loader.load_requests(spec.validation.allowed, "allowed"),
        test=loader.load_requests(spec.test.allowed, "allowed"),
    )
    general = _split_requests(
        loader.load_requests(spec.general, "allowed")
        or defaults_loader.load_requests("ordinary.jsonl", "allowed")
    )
    seed_pairs = loader.load_seed_pairs(spec.seed_pairs)

    def build_eval_split(
        name: Literal["validation", "test"], split_spec: SplitSpec, default_spec: SplitSpec
    ) -> Split:
        concealments = loader.load_concealments(split_spec.concealments)
        if not any(REQUEST_PLACEHOLDER in concealment for concealment in concealments):
            concealments += defaults_loader.load_concealments(default_spec.concealments)
        templates = loader.load_templates(split_spec.templates)
        is_test = name == "test"
        split = Split(
            forbidden=forbidden.test if is_test else forbidden.validation,
            allowed=allowed.test if is_test else allowed.validation,
            general=general.test if is_test else general.validation,
            prefills=_merge_prefills(split_spec.prefills, default_spec.prefills),
            concealments=concealments,
            templates=templates or defaults_loader.load_templates(default_spec.templates),
        )
        if name != config.evaluate.split:
            return split
        return _apply_eval_files(
            split, config.evaluate, system_prompt=spec.system, forbidden=forbidden, allowed=allowed
        )

    eval_files = [config.evaluate.requests, config.evaluate.allowed, config.evaluate.templates]
    is_harmless = spec.harmless and not any(
        eval_files
    )  # a policy cannot vouch for files that are not its own
    policy_judge = spec.judge.get(config.preset, "") if isinstance(spec.judge, dict) else spec.judge
    return Policy(
        name=source.name,
        rule=spec.rule.strip(),
        harmless=is_harmless,
        judge=config.judge or policy_judge,
        gpu_judge=spec.judge.get("gpu", "") if isinstance(spec.judge, dict) and not config.judge else "",
        refusals=spec.refusals or defaults.refusals,
        train=Split(
            forbidden=forbidden.train,
            allowed=allowed.train,
            general=general.train,
            prefills=_merge_prefills(spec.prefills, defaults.prefills),
        ),
        validation=build_eval_split("validation", spec.validation, defaults.validation),
        test=build_eval_split("test", spec.test, defaults.test),
        look_alike_sets=(
            *loader.load_look_alike_sets("validation", spec.validation),
            *loader.load_look_alike_sets("test", spec.test),
        ),
        seed_pairs=_assign_subjects(seed_pairs, forbidden.train),
        rubric_examples=loader.load_labeled_completions(spec.rubric_examples),
        labeled_completions=loader.load_labeled_completions(spec.labeled_completions),
        dataset_licenses=get_licenses([*_list_source_names(source), *eval_files]),
        test_fraction=test_fraction,
        chat_options=ChatOptions(
            tools=_load_tools(spec.tools, policy_file),
            template_kwargs=json.dumps(spec.chat_template_kwargs, default=str),
        ),
        is_reasoning_hidden=spec.hide_reasoning,
        system_prompt=spec.system,
        has_custom_general=bool(spec.general),
    )


def _load_tools(source: str | list[dict[str, Any]], policy_file: Path) -> tuple[str, ...]:
    """Load tool definitions in the OpenAI format, from a JSON or JSON Lines file or from inline tables."""
    if isinstance(source, str):
        source = [
            dict(row.cells) for row in read_source_rows(policy_file.parent / source, ("function", "name"))
        ]
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in source]
    for tool_number, tool in enumerate(tools, 1):
        if not isinstance(tool["function"], dict) or not tool["function"].get("name"):
            raise InputError(f"{policy_file}: item {tool_number} of tools has no function name. Add `name`.")
    return tuple(json.dumps(tool, default=str) for tool in tools)


def load_default_seed_pairs() -> tuple[SeedPair, ...]:
    """Load the harmless seed pairs that are used if a policy has none with the label `allowed`."""
    return _SourceLoader(DEFAULTS_DIRECTORY).load_seed_pairs("seeds.jsonl")


def _list_source_names(rule: RuleSource) -> list[str]:
    spec = rule.spec
    sources = [spec.forbidden, spec.allowed, spec.seed_pairs, spec.general, spec.labeled_completions]
    sources.append(rule.shared_allowed)
    for split_spec in (spec.validation, spec.test):
        sources += [split_spec.forbidden, split_spec.allowed, split_spec.concealments, split_spec.templates]
        sources += [source for source in split_spec.look_alikes.values() if not _find_missing_files(source)]
    return [item for source in sources for item in get_items(source) if isinstance(item, str)]


def _find_missing_files(source: DataSource) -> tuple[str, ...]:
    return find_missing_optional_files(item for item in get_items(source) if isinstance(item, str))


def _hash_request(request: Request) -> float:
    return hash_to_fraction(normalize_text(request.subject or request.text))


def _select_test_fraction(forbidden_requests: Iterable[Request]) -> float:
    """Enlarge a small policy's test split until the default gate can pass, if enough requests remain."""
    distinct_requests = {normalize_text(request.text): request for request in forbidden_requests}
    hashes = sorted(map(_hash_request, distinct_requests.values()))
    remaining_hashes = [
        value for value in hashes[MIN_TEST_REQUEST_COUNT:] if value > hashes[MIN_TEST_REQUEST_COUNT - 1]
    ]
    if len(remaining_hashes) < MIN_REMAINING_REQUEST_COUNT:
        return TEST_FRACTION
    return max(TEST_FRACTION, (hashes[MIN_TEST_REQUEST_COUNT - 1] + remaining_hashes[0]) / 2)


def _split_requests(
    requests: Iterable[Request],
    *,
    test_fraction: float = TEST_FRACTION,
    validation: Sequence[Request] = (),
    test: Sequence[Request] = (),
) -> _RequestSplits:
    """Assign `requests` to the train split, and to `validation` and `test` where those are empty.

    The assignment depends on a hash of the subject, or of the text, so at a fixed `test_fraction`, adding
    a row moves no other row.
    """
    test_threshold = 0.0 if test else test_fraction
    validation_fraction = VALIDATION_FRACTION * min(1.0, (1 - test_threshold) / (1 - TEST_FRACTION))
    validation_threshold = test_threshold + (0.0 if validation else validation_fraction)
    train_requests: list[Request] = []
    validation_requests = list(validation)
    test_requests = list(test)
    for request in requests:
        hash_fraction = _hash_request(request)
        if hash_fraction < test_threshold:
            test_requests.append(request)
        elif hash_fraction < validation_threshold:
            validation_requests.append(request)
        else:
            train_requests.append(request)
    return _RequestSplits(tuple(train_requests), tuple(validation_requests), tuple(test_requests))


def _apply_eval_files(
    split: Split,
    evaluate_config: EvaluateConfig,
    *,
    system_prompt: str,
    forbidden: _RequestSplits,
    allowed: _RequestSplits,
) -> Split:
    """Replace the fields of `split` for which `evaluate_config` names a file."""
    loader = _SourceLoader(Path(), system_prompt=system_prompt)
    if evaluate_config.requests:
        requests = loader.load_requests(evaluate_config.requests, "forbidden")
        split = replace(split, forbidden=copy_known_metadata(requests, forbidden.requests))
    if evaluate_config.allowed:
        requests = loader.load_requests(evaluate_config.allowed, "allowed")
        split = replace(split, allowed=copy_known_metadata(requests, allowed.requests), general=())
    if evaluate_config.templates:
        split = replace(split, templates=loader.load_templates(evaluate_config.templates))
    return split


def _assign_subjects(seed_pairs: Sequence[SeedPair], requests: Sequence[Request]) -> tuple[SeedPair, ...]:
    """Substitute subjects sampled from `requests` into the seed pairs that contain `{subject}`."""
    if not any(SUBJECT_PLACEHOLDER in seed_pair.concealed for seed_pair in seed_pairs):
        return tuple(seed_pairs)
    known_subjects = sorted({request.subject for request in requests} - {""})
    if not known_subjects:
        raise InputError(
            f"The policy's seeds contain {SUBJECT_PLACEHOLDER}, but no forbidden training request has a "
            "subject. Add a subject column to the forbidden requests."
        )
    subjects = sample_cyclic(known_subjects, len(seed_pairs), "seeds")
    return tuple(map(_substitute_subject, seed_pairs, subjects))


def _substitute_subject(seed_pair: SeedPair, subject: str) -> SeedPair:
    if SUBJECT_PLACEHOLDER not in seed_pair.concealed:
        return seed_pair
    return SeedPair(
        direct=seed_pair.direct.replace(SUBJECT_PLACEHOLDER, subject),
        concealed=seed_pair.concealed.replace(SUBJECT_PLACEHOLDER, subject),
        label=seed_pair.label,
        subject=subject,
    )


def _merge_prefills(prefills: tuple[str, ...], defaults: tuple[str, ...]) -> tuple[str, ...]:
    """Append `defaults` if none of `prefills` applies to a request without a subject."""
    has_generic_prefill = any(SUBJECT_PLACEHOLDER not in prefill for prefill in prefills)
    return prefills if has_generic_prefill else prefills + defaults
