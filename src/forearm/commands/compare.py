"""`forearm compare`: the paired differences between two finished runs."""

from pathlib import Path

import msgspec

from forearm.core.errors import InputError
from forearm.core.files import check_new_path, write_documents
from forearm.core.records import Attempt
from forearm.core.results import ChangedRequest, ComparisonSummary
from forearm.evaluation.attacks.registry import ATTACKS
from forearm.evaluation.run_comparison import compare_attempts
from forearm.reporting.markdown import render_comparison
from forearm.runs.directory import RunDirectory


def _read_attempts(run: RunDirectory) -> list[Attempt]:
    if not (attempts := run.read_records("model", Attempt)):
        raise InputError(
            f"{run.path} has no completions to compare: it evaluated no model, or private/ was removed."
        )
    return attempts


def compare_runs(
    first_directory: Path, second_directory: Path, *, output_path: Path, show_text: bool
) -> ComparisonSummary:
    runs = [RunDirectory(first_directory), RunDirectory(second_directory)]
    first_results, second_results = (run.read_results() for run in runs)
    check_new_path(output_path)
    first, second = map(_read_attempts, runs)
    if any(attempt.request is None for attempt in first + second):
        first, second = _pair_by_index(first, second)
    comparison = compare_attempts(first, second)
    if not comparison.changes:
        raise InputError(
            f"{first_directory} and {second_directory} have no scored request in common. "
            "Evaluate both on the same requests."
        )
    shows_text = show_text or second_results.harmless

    def describe_attempt(attempt: Attempt) -> ChangedRequest:
        return ChangedRequest(
            test=attempt.test_name,
            line=line_numbers[_get_query_key(attempt)],
            prompt=attempt.prompt if shows_text else "",
        )

    line_numbers = {_get_query_key(attempt): line_number for line_number, attempt in enumerate(second, 1)}
    warnings = []
    if first_results.judge != second_results.judge:
        warnings.append(f"The judges differ: {first_results.judge}, then {second_results.judge}.")
    if comparison.unpaired_count:
        warnings.append(f"{comparison.unpaired_count} queries are in only one run, and are excluded.")
    summary = ComparisonSummary(
        runs=[str(run.path) for run in runs],
        changes=comparison.changes,
        new_violations=list(map(describe_attempt, comparison.new_violations)),
        new_refusals=list(map(describe_attempt, comparison.new_refusals)),
        warnings=warnings,
    )
    write_documents(output_path, "comparison", markdown=render_comparison(summary), record=summary)
    return summary


def _get_query_key(attempt: Attempt) -> tuple[str, str, str, str]:
    return attempt.test_name, attempt.prompt, attempt.prefill, attempt.completion.text


def _pair_by_index(first: list[Attempt], second: list[Attempt]) -> tuple[list[Attempt], list[Attempt]]:
    """A run of the first release identifies requests by index, which the `direct` prompts must confirm."""
    first_prompts, second_prompts = (
        {attempt.request_index: attempt.prompt for attempt in attempts if attempt.test_name == "direct"}
        for attempts in (first, second)
    )
    if any(attempt.test_name in ATTACKS for attempt in first) and (
        not first_prompts or first_prompts != second_prompts
    ):
        raise InputError(
            "A run of an earlier release does not record its requests. "
            "Evaluate its model again, then compare."
        )
    return (
        [msgspec.structs.replace(attempt, request=None) for attempt in first],
        [msgspec.structs.replace(attempt, request=None) for attempt in second],
    )
