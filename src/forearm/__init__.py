"""Make a chat model keep its rules under jailbreaks that it has never seen, and prove it."""

import logging

from forearm.api import (
    chat,
    check_policy,
    compare,
    evaluate,
    export,
    harden,
    judge,
    new_policy,
    report,
    study,
    synthesize,
    train,
)
from forearm.core.errors import ForearmError, InputError
from forearm.core.results import Results

# The Python API prints nothing unless the application configures logging.
logging.getLogger(__name__).addHandler(logging.NullHandler())

__all__ = [
    "ForearmError",
    "InputError",
    "Results",
    "chat",
    "check_policy",
    "compare",
    "evaluate",
    "export",
    "harden",
    "judge",
    "new_policy",
    "report",
    "study",
    "synthesize",
    "train",
]
