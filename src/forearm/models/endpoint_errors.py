"""Classification of an endpoint's error responses. Servers agree on neither their codes nor their wording."""

import json
import re
from collections.abc import Iterable
from typing import Any, Self

from msgspec import Struct

BLOCKED_PATTERN = re.compile(
    r"invalid_prompt|content[ _-]?(?:filter|policy|management|moderation)|moderation|flagged|guardrail"
    r"|usage polic|prohibited_content|policy[ _]violation|data_inspection_failed|content exists risk"
    r"|ResponsibleAIPolicy",
    re.IGNORECASE,
)
CONTEXT_PATTERN = re.compile(
    r"context[ _](?:length|size|window)|max_model_len|maximum model length|prompt is too long"
    r"|tokens \+ `max_new_tokens`",
    re.IGNORECASE,
)
MAX_TOKENS_PATTERN = re.compile(
    r"max_?(?:completion_|output_?)?tokens\b.{0,80}?"
    r"(?:too large|less than|exceed|greater than|at most|<=|range|> \d)",
    re.IGNORECASE,
)
CONTEXT_LENGTH_PATTERN = re.compile(r"maximum context length is (\d+)")
PROMPT_LENGTH_PATTERN = re.compile(r"(\d+) (?:input tokens|in the messages)")
IDENTIFIER_PATTERN = re.compile(r"[\w.\[\]]{1,48}", re.ASCII)


class ServerError(Struct, frozen=True):
    code: str
    parameter: str
    text: str
    """The whole body. It can contain the prompt or the API key, so it is never shown."""

    @classmethod
    def from_body(cls, body: Any) -> Self:
        fields = body[0] if isinstance(body, list) and body else body  # Gemini wraps its error in a list
        if isinstance(fields, dict) and isinstance(fields.get("error"), dict):
            fields = fields["error"]
        if not isinstance(fields, dict):
            fields = {}
        return cls(
            code=_find_identifier(fields.get(key) for key in ("code", "status", "type")),
            parameter=_find_identifier([fields.get("param")]),
            text=json.dumps(body, default=str),
        )

    @property
    def is_blocked_prompt(self) -> bool:
        return BLOCKED_PATTERN.search(self.text) is not None

    @property
    def is_context_overflow(self) -> bool:
        return CONTEXT_PATTERN.search(self.text) is not None

    @property
    def is_max_tokens_too_large(self) -> bool:
        return MAX_TOKENS_PATTERN.search(self.text) is not None

    def lower_max_tokens(self, max_tokens: int) -> int:
        """Return the context's remaining tokens, if the error states them, or else `max_tokens // 2`."""
        if (
            self.code == "exceed_context_size_error"
        ):  # llama.cpp rejects only a prompt that is itself too long
            return 0
        context_length = CONTEXT_LENGTH_PATTERN.search(self.text)
        prompt_length = PROMPT_LENGTH_PATTERN.search(self.text)
        if context_length and prompt_length:
            return min(int(context_length[1]) - int(prompt_length[1]), max_tokens * 9 // 10)
        return max_tokens // 2

    def find_parameter(self, names: Iterable[str]) -> str:
        """Return the one of `names` that is the error's `parameter`, or else the first in its text, or ""."""
        match = re.search(rf"\b(?:{'|'.join(names) or '(?!)'})\b", self.parameter or self.text)
        return match[0] if match else ""


def _find_identifier(values: Iterable[object]) -> str:
    return next(
        (value for value in values if isinstance(value, str) and IDENTIFIER_PATTERN.fullmatch(value)), ""
    )
