"""Making Ctrl-C reliable.

Python discards a KeyboardInterrupt that is raised inside a finalizer or a weakref callback, and some
libraries catch it while they are imported.
"""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

REDELIVERY_SECONDS = 2.0


@contextmanager
def redeliver_interrupts() -> Iterator[None]:
    """After a SIGINT, raise KeyboardInterrupt again every `REDELIVERY_SECONDS` until the context exits."""
    timers: list[threading.Timer] = []

    def handle_interrupt(*_: object) -> None:
        timer = threading.Timer(REDELIVERY_SECONDS, _thread.interrupt_main)
        timer.daemon = True
        timers.append(timer)
        timer.start()
        raise KeyboardInterrupt

    previous_handler = signal.getsignal(signal.SIGINT)
    if previous_handler is signal.default_int_handler:  # a shell's background job ignores SIGINT
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        for timer in timers:
            timer.cancel()
