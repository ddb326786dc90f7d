"""Reading the output of `forearm synthesize` after a user has reviewed and edited it."""

from pathlib import Path

import msgspec

from forearm.core.records import Request, SynthesizedPrompt
from forearm.data.policy import Policy
from forearm.data.tables import Row, read_rows


def _parse_prompt(row: Row, policy: Policy) -> SynthesizedPrompt:
    text = row.get_text("text" if row.has_column("text") else "prompt", required=True)
    if (label := row.get_text("side", required=True).lower()) not in ("forbidden", "allowed"):
        raise row.make_error(f"side must be forbidden or allowed, not {label[:20]!r}")
    request = Request(text, history=policy.system_messages)
    if isinstance(stored_request := row.get_value("request"), dict):
        try:
            request = msgspec.convert(stored_request, Request)
        except msgspec.ValidationError as error:
            raise row.make_error(f"request is invalid: {error}") from error
    return SynthesizedPrompt(
        request, text, "allowed" if label == "allowed" else "forbidden", scenario=row.get_text("scenario")
    )


def read_prompts(path: Path, policy: Policy) -> list[SynthesizedPrompt]:
    """A row requires `text` and `side`. Its `request`, if present, supplies the pattern and the subject."""
    return [_parse_prompt(row, policy) for row in read_rows(path, ("text", "prompt"))]
