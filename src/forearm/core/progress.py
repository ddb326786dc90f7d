"""Progress reporting for long operations. It is a no-op unless a reporter is installed.

Messages use `logging`, under the `forearm` logger. Neither may contain a request or a completion.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

ProgressCallback = Callable[[int], None]
"""Receives the number of steps completed since the previous call."""

ProgressReporter = Callable[[str, int], AbstractContextManager[ProgressCallback]]
"""Receives an operation's description and total step count."""

_reporter: ContextVar[ProgressReporter | None] = ContextVar("reporter", default=None)


@contextmanager
def use_reporter(reporter: ProgressReporter) -> Iterator[None]:
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)


def track_progress(description: str, total: int) -> AbstractContextManager[ProgressCallback]:
    """Track an operation of `total` steps. An empty `description` is not displayed."""
    reporter = _reporter.get()
    return reporter(description, total) if reporter and description else nullcontext(lambda _: None)
