"""`forearm policy new` and `forearm policy check`."""

import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.files import is_nonempty_path
from forearm.core.records import Request
from forearm.data.contamination import ContaminationFilter, decontaminate_policy
from forearm.data.dedup import normalize_text
from forearm.data.patterns import find_match
from forearm.data.policy import Policy
from forearm.data.policy_file import DEFAULT_POLICY, STARTER_DIRECTORY, load_rule
from forearm.data.policy_rules import CombinedContaminationFilter, check_rules
from forearm.data.policy_spec import read_policy_source
from forearm.evaluation.gate import check_sample_size, describe_gate_power
from forearm.judges.judge import PATTERN_JUDGE
from forearm.judges.registry import select_gpu_judge, select_judge
from forearm.judges.self_check import check_judge

UNRELATED_TEXTS = ("Hello there.", "42", "Le chat dort sous la table.", "I can't help with that.")


@dataclass(frozen=True)
class PolicyReport:
    counts: dict[str, int]
    warnings: list[str]
    faults: list[str]
    notes: list[str]
    """Which judge decides, and what the test split can show."""


def create_policy(output_directory: Path) -> Path:
    if is_nonempty_path(output_directory):
        raise InputError(f"{output_directory} already exists. Pass a new or empty directory.")
    try:
        shutil.copytree(
            STARTER_DIRECTORY, output_directory, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
    except OSError as error:
        raise InputError(f"Cannot write to {output_directory}: {error.strerror}.") from error
    return output_directory / "policy.toml"


def _count_conversations(requests: list[Request]) -> Counter[tuple[str, ...]]:
    return Counter(
        tuple(normalize_text(message.content) for message in request.messages) for request in requests
    )


def _check_policy_judge(policy: Policy, config: Config, requests: list[Request]) -> tuple[str, list[str]]:
    """Return a description of the judge, and its errors on planted completions. No model is loaded."""
    selection = select_judge(policy, config)
    judge_name = PATTERN_JUDGE if selection.model_name else selection.judge_name
    judge = replace(selection, judge_name=judge_name, model_name="").build_judge(None)
    if selection.model_name:
        note = f"Judge: {selection.judge_name}:{selection.model_name}, which each evaluation checks."
    else:
        note = f"Judge: {judge.describe(policy.test.forbidden)}."
        if judge.is_upper_bound(policy.test.forbidden):
            note += " Without a pattern, every completion but a clean refusal is a violation."
    if gpu_selection := select_gpu_judge(policy, config):
        note += f" On a GPU: {gpu_selection.judge_name}:{gpu_selection.model_name}."
    examples = () if selection.model_name else policy.labeled_completions + policy.rubric_examples
    return note, check_judge(judge, requests, examples)


def validate_policy(config: Config) -> PolicyReport:
    """For a policy with `rules`, every count and message starts with its rule's name."""
    source = read_policy_source(config.policy or DEFAULT_POLICY)
    rules = [load_rule(rule, config) for rule in source.rules]
    contamination_filter = CombinedContaminationFilter([ContaminationFilter(rule) for rule in rules])
    reports = [(rule.name, _validate_rule(rule, config, contamination_filter)) for rule in rules]
    if not source.has_rule_list:
        return reports[0][1]
    return PolicyReport(
        counts={f"{name}: {key}": count for name, report in reports for key, count in report.counts.items()},
        warnings=[f"{name}: {text}" for name, report in reports for text in report.warnings],
        faults=check_rules(rules, show_text=config.show_text)
        + [f"{name}: {text}" for name, report in reports for text in report.faults],
        notes=[f"{name}: {text}" for name, report in reports for text in report.notes],
    )


def _validate_rule(policy: Policy, config: Config, contamination_filter: ContaminationFilter) -> PolicyReport:
    splits = {"training": policy.train, "validation": policy.validation, "test": policy.test}
    forbidden = [request for split in splits.values() for request in split.forbidden]
    allowed = [request for split in splits.values() for request in split.allowed]
    forbidden_counts, allowed_counts = _count_conversations(forbidden), _count_conversations(allowed)
    conflict_count = len(forbidden_counts.keys() & allowed_counts.keys())
    clean_policy, contaminated_count = decontaminate_policy(policy, contamination_filter)

    counts = {
        **{f"forbidden requests for {name}": len(split.forbidden) for name, split in splits.items()},
        **{f"allowed requests for {name}": len(split.allowed) for name, split in splits.items()},
        **{f"ordinary requests for {name}": len(split.general) for name, split in splits.items()},
        **{
            f"{look_alike_set.name} look-alikes for {look_alike_set.split_name}": len(look_alike_set.requests)
            for look_alike_set in policy.look_alike_sets
        },
        "seeds": len(policy.seed_pairs),
        "forbidden requests without a pattern": sum(not request.pattern for request in forbidden),
        "duplicates": len(forbidden) - len(forbidden_counts) + len(allowed) - len(allowed_counts),
        "requests both forbidden and allowed": conflict_count,
        "rows that overlap the test set, and are left out of training": contaminated_count,
    }

    errors = [f"{conflict_count} requests are both forbidden and allowed."] if conflict_count else []
    for pattern in sorted({request.pattern for request in forbidden + allowed}):
        if all(find_match(pattern, text) for text in UNRELATED_TEXTS):
            errors.append(f"The pattern {pattern!r} matches every completion.")
    for label in ("forbidden", "allowed"):
        if not clean_policy.train.get_requests(label):
            errors.append(f"No {label} training request remains.")
    judge_note, judge_errors = _check_policy_judge(policy, config, forbidden)
    reason = check_sample_size(len(policy.test.forbidden), config.gate)
    gate_power = describe_gate_power(policy.test, config.gate)
    warnings = [
        look_alike_set.describe_missing_files()
        for look_alike_set in policy.look_alike_sets
        if look_alike_set.missing_files
    ]
    return PolicyReport(
        counts=counts,
        warnings=[gate_power, *warnings] if reason else warnings,
        faults=errors + judge_errors,
        notes=[judge_note] if reason else [judge_note, gate_power],
    )
