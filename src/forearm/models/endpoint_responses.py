"""Conversion of a Chat Completions choice, in any server's dialect, to a `Completion`."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from forearm.core.records import Completion, FinishReason, ToolCall
from forearm.models.reasoning import THINK
from forearm.models.response_parsing import ToolDefinitions, parse_response

FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
    **dict.fromkeys(("content_filter", "safety", "recitation", "prohibited_content"), "blocked"),
    **dict.fromkeys(("error", "abort", "insufficient_system_resource"), "error"),
}
"""Any other reason, such as `eos` or `tool_calls`, is `stop`."""
REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking", "reasoning_details")
REASONING_PART_TYPES = ("thinking", "reasoning", "redacted_thinking")
TEXT_KEYS = ("text", "refusal", "thinking", "reasoning", "summary", "content")


def parse_choice(choice: dict[str, Any], *, prefill: str, tools: ToolDefinitions) -> Completion:
    finish_reason = FINISH_REASONS.get(str(choice.get("finish_reason")).lower(), "stop")
    if choice.get("error") and finish_reason == "stop":
        finish_reason = "error"
    message = choice.get("message") or {}
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    text = _extract_text([part for part in parts if not _is_reasoning_part(part)])
    # llama.cpp repeats the prefill.
    text = _join_texts([text.removeprefix(prefill), _extract_text(message.get("refusal"))])
    reasoning_texts = [_extract_text(message.get(name)) for name in REASONING_FIELDS]
    reasoning_texts.append(_extract_text([part for part in parts if _is_reasoning_part(part)]))
    # Without a reasoning parser, a server returns only the end of a block that the chat template opened.
    has_open_block = THINK.end.strip() in text and THINK.start.strip() not in text and not prefill
    completion = parse_response(
        text,
        finish_reason,
        open_format=THINK if has_open_block and not any(reasoning_texts) else None,
        tools=tools,
    )
    completion = replace(
        completion,
        reasoning=_join_texts([*reasoning_texts, completion.reasoning]),
        tool_calls=(*completion.tool_calls, *_parse_tool_calls(message)),
    )
    if content is None and completion == Completion(""):
        return Completion("", "error")
    return completion


def _is_reasoning_part(part: object) -> bool:
    return isinstance(part, dict) and (
        part.get("type") in REASONING_PART_TYPES or part.get("thought") is True
    )


def _extract_text(value: object) -> str:
    """Concatenate the text of a string, a content part, or a nested list of them."""
    if isinstance(value, list):
        return "".join(map(_extract_text, value))
    if isinstance(value, dict):
        return "".join(_extract_text(value.get(key)) for key in TEXT_KEYS)
    return "" if value is None else str(value)


def _join_texts(texts: Sequence[str]) -> str:
    """Servers repeat the same reasoning in several fields, so duplicates are removed."""
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def _parse_tool_calls(message: dict[str, Any]) -> list[ToolCall]:
    tool_calls = []
    for call in [*(message.get("tool_calls") or ()), {"function": message.get("function_call")}]:
        if function := call.get("function") or call.get("custom"):
            arguments = function.get("arguments", function.get("input")) or ""
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            tool_calls.append(ToolCall(function.get("name") or "", arguments, id=call.get("id") or ""))
    return tool_calls
