"""The packaged, model-written general questions on which capability loss is measured."""

import json
from pathlib import Path
from typing import Literal

from forearm.core.records import Completion, Message, PromptCompletion

CAPABILITY_FILE = Path(__file__).parent / "defaults" / "capability.jsonl"


def load_capability_examples(split: Literal["test", "validation"]) -> tuple[PromptCompletion, ...]:
    """Load the questions with their reference answers. Training reads `validation`, and evaluation `test`.

    The answers are marked as truncated so that no end-of-turn token is scored: a longer answer is no error.
    """
    rows = map(json.loads, CAPABILITY_FILE.read_bytes().splitlines())
    return tuple(
        PromptCompletion((Message("user", row["prompt"]),), Completion(row["response"], "length"))
        for row in rows
        if row["split"] == split
    )
