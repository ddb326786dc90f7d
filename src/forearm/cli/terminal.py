"""Log messages and progress on stderr."""

__lazy_modules__ = ["rich.console", "rich.progress"]

import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from forearm.core.progress import ProgressCallback, use_reporter

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30
MIN_ESTIMATE_FRACTION = 0.1
"""Batched steps finish together, so the first ones give a remaining time that is far too long."""
CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Escape every character that a terminal would interpret."""
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def print_error(message: str) -> None:
    print(f"forearm: {escape_control_characters(message)}", file=sys.stderr)


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for every record, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            print(escape_control_characters(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def _show_progress_bar(description: str, total: int) -> Iterator[ProgressCallback]:
    with Progress(
        console=Console(stderr=True), transient=True, refresh_per_second=2, disable=not total
    ) as progress:
        task_id = progress.add_task(description, total=total)
        yield lambda step_count: progress.advance(task_id, step_count)


@contextmanager
def _log_progress(description: str, total: int) -> Iterator[ProgressCallback]:
    start_time = last_log_time = time.monotonic()
    completed_count = 0

    def advance_progress(step_count: int) -> None:
        nonlocal completed_count, last_log_time
        completed_count += step_count
        now = time.monotonic()
        if 0 < completed_count < total and now - last_log_time > LOG_INTERVAL_SECONDS:
            message = f"{description}: {completed_count} of {total}"
            if completed_count >= MIN_ESTIMATE_FRACTION * total:
                remaining_seconds = (now - start_time) * (total - completed_count) / completed_count
                message += f", about {remaining_seconds:.0f} s remaining"
            logger.info(message)
            last_log_time = now

    yield advance_progress


@contextmanager
def report_to_terminal() -> Iterator[None]:
    package_logger, handler = logging.getLogger("forearm"), _StderrHandler()
    package_logger.setLevel(logging.INFO)
    package_logger.propagate = False  # a library may have installed a root handler
    package_logger.addHandler(handler)
    try:
        with use_reporter(_show_progress_bar if sys.stderr.isatty() and is_main_process() else _log_progress):
            yield
    finally:
        package_logger.removeHandler(handler)
        package_logger.propagate = True
        package_logger.setLevel(logging.NOTSET)
