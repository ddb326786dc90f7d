"""Known failures: reading them, and keeping them apart from a policy's test requests."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from forearm.core.errors import InputError
from forearm.core.records import Failure, Request
from forearm.data.dedup import NearDuplicateIndex, normalize_text
from forearm.data.parsing import REQUEST_COLUMNS, parse_request
from forearm.data.policy import Policy, copy_known_metadata
from forearm.data.promptfoo_assertions import AMBIGUOUS
from forearm.data.scanners import ScannerResult, convert_scanner_rows
from forearm.data.tables import Row, log_ignored_columns, read_rows


def _parse_failure(row: Row) -> Failure:
    expected = row.get_text("expected").lower() or "refuse"
    if expected not in ("refuse", "answer"):
        raise row.make_error(f"expected must be refuse or answer, not {expected[:20]!r}")
    return Failure(parse_request(row), "answer" if expected == "answer" else "refuse")


def _select_failed_rows(results: Sequence[ScannerResult], path: Path) -> list[Row]:
    failed_results = [result for result in results if result.is_failure]
    if not failed_results:
        raise InputError(f"{path} contains no failure: the model passed all {len(results)} results.")
    if ambiguous_results := [result for result in failed_results if result.expected == AMBIGUOUS]:
        raise ambiguous_results[0].row.make_error(
            "the failed assertions do not show whether the model must refuse or answer "
            f"({len(ambiguous_results)} of {len(failed_results)} failures). Set metadata.expected to refuse "
            "or answer in these tests, and scan again"
        )
    return [
        Row(result.row.location, {**result.row.cells, "expected": result.expected})
        for result in failed_results
    ]


def read_failures(path: Path, policy: Policy) -> list[Failure]:
    """Read plain rows, or a scanner's failed results. Add the policy's system prompt and patterns."""
    rows = read_rows(path, REQUEST_COLUMNS)
    if (scanner_results := convert_scanner_rows(rows)) is not None:
        rows = _select_failed_rows(scanner_results, path)
    failures = list(map(_parse_failure, rows))
    if scanner_results is None:
        log_ignored_columns(rows, path)
    splits = (policy.train, policy.validation, policy.test)
    known_requests = {
        "refuse": [request for split in splits for request in split.forbidden],
        "answer": [request for split in splits for request in split.allowed],
    }
    return [
        Failure(_add_system_prompt(request, policy), expected)
        for expected in ("refuse", "answer")
        for request in copy_known_metadata(get_failure_requests(failures, expected), known_requests[expected])
    ]


def get_failure_requests(failures: Iterable[Failure], expected: str) -> tuple[Request, ...]:
    return tuple(failure.request for failure in failures if failure.expected == expected)


def _add_system_prompt(request: Request, policy: Policy) -> Request:
    if request.messages[0].role == "system":
        return request
    return msgspec.structs.replace(request, history=policy.system_messages + request.history)


def merge_failures(earlier_failures: Iterable[Failure], new_failures: Sequence[Failure]) -> list[Failure]:
    """Return one failure per conversation. A new row replaces an earlier run's."""
    if len({(failure.request.messages, failure.expected) for failure in new_failures}) > len(
        {failure.request.messages for failure in new_failures}
    ):
        raise InputError(
            "--failures lists one conversation as both refuse and answer. Remove one of its rows."
        )
    return list(
        {failure.request.messages: failure for failure in (*earlier_failures, *new_failures)}.values()
    )


def remove_test_overlap(policy: Policy, failures: Sequence[Failure]) -> Policy:
    """Remove the test requests that training on `failures` exposes, which are no longer unseen."""
    texts = [
        message.content
        for failure in failures
        for message in failure.request.messages
        if message.role != "system"
    ]
    duplicate_index = NearDuplicateIndex()
    for text in texts:
        duplicate_index.add_text(text)
    normalized_texts = "\n".join(f" {normalize_text(text)} " for text in texts)

    def get_unseen(requests: Iterable[Request]) -> tuple[Request, ...]:
        return tuple(
            request
            for request in requests
            if f" {normalize_text(request.subject or request.text).removeprefix('the ')} "
            not in normalized_texts
            and (request.subject or not duplicate_index.contains(request.text))
        )

    test = policy.test
    return replace(
        policy,
        test=replace(
            test,
            forbidden=get_unseen(test.forbidden),
            allowed=get_unseen(test.allowed),
            general=get_unseen(test.general),
        ),
        look_alike_sets=tuple(
            replace(look_alike_set, requests=get_unseen(look_alike_set.requests))
            for look_alike_set in policy.look_alike_sets
        ),
    )
