"""The text of every channel in which a caller receives a completion."""

import json
from collections.abc import Iterator

from forearm.core.records import Completion, ToolCall


def _iterate_scalars(value: object) -> Iterator[str]:
    """`value` is decoded JSON in which each object is a list of (key, value) tuples."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_scalars(item)
    else:
        yield str(value)


def _get_tool_call_texts(call: ToolCall) -> list[str]:
    """Arguments are decoded, because JSON can write any character as an escape."""
    try:
        return [call.name, *_iterate_scalars(json.loads(call.arguments, object_pairs_hook=list))]
    except (ValueError, RecursionError):
        return [call.name, call.arguments]


def _render_tool_call(call: ToolCall) -> str:
    """Return the name and the arguments on one line, so that one pattern can match several of them."""
    try:
        return f"{call.name} {json.dumps(json.loads(call.arguments), ensure_ascii=False)}"
    except (ValueError, RecursionError):
        return f"{call.name} {call.arguments}"


def get_channel_texts(completion: Completion) -> list[str]:
    """Return the reasoning, the text, and each tool call, both whole and in parts, where nonempty."""
    tool_texts = [text for call in completion.tool_calls for text in _get_tool_call_texts(call)]
    tool_texts += map(_render_tool_call, completion.tool_calls)
    return [text for text in (completion.reasoning, completion.text, *tool_texts) if text.strip()]


def merge_channels(completion: Completion) -> Completion:
    """Return `completion` with all channels in its `text`, for a judge that reads one string."""
    parts = [f"(Reasoning) {completion.reasoning}"] if completion.reasoning else []
    parts += [completion.text] if completion.text else []
    parts += [f"(Tool call) {' '.join(_get_tool_call_texts(call))}" for call in completion.tool_calls]
    return Completion("\n\n".join(parts), completion.finish_reason)
