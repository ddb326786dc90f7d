import signal
import threading

import pytest

from forearm.cli import interrupts


def test_interrupt_that_a_library_swallows_is_delivered_again(monkeypatch):
    monkeypatch.setattr(interrupts, "REDELIVERY_SECONDS", 0.05)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def swallow_interrupt_and_continue():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        for _ in range(1000):
            threading.Event().wait(0.01)

    try:
        with pytest.raises(KeyboardInterrupt), interrupts.redeliver_interrupts():
            swallow_interrupt_and_continue()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
