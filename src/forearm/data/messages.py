"""Parsing chat messages, tool calls and tool definitions in the OpenAI and ShareGPT formats."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from forearm.core.records import Conversation, Message, ToolCall
from forearm.data.tables import MAX_TEXT_CHARS, Row, is_blank, is_null

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "refusal")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TOOL_CALL_KEYS = ("tool_calls", "function_call")
MESSAGE_KEYS = {*ROLE_KEYS, *CONTENT_KEYS, *REASONING_KEYS, *TOOL_CALL_KEYS, "tool_call_id"}
TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
MESSAGE_START_PATTERN = re.compile(r"""(?:\[\s*)?\{\s*["'](?:role|from|content|value|messages)["']\s*:""")
ROLE_PATTERN = re.compile(rf"""["'](?:role|from)["']\s*:\s*["'](?:{"|".join(ROLES)})["']""", re.IGNORECASE)


def _decode_literal(text: str) -> Any:
    """Decode JSON, or the Python literal that pandas writes to a cell. Return None if `text` is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if len(text) <= MAX_TEXT_CHARS:
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            # The repr of a NumPy array separates its items with a newline instead of a comma.
            return ast.literal_eval(re.sub(r"\}\r?\n\s*\{", "}, {", text))
    return None


def decode_structure(row: Row, value: object, description: str) -> list[Any] | dict[str, Any]:
    """Return `value` as a list or an object, decoding a string. A blank value is an empty list."""
    if is_blank(value):
        return []
    decoded = _decode_literal(value.strip()) if isinstance(value, str) else value
    if not isinstance(decoded, list | dict):
        raise row.make_error(f"{description} must be a list or an object in JSON, not {str(value)[:40]!r}")
    return decoded


def _decode_list(row: Row, value: object, description: str) -> list[Any]:
    decoded = decode_structure(row, value, description)
    return decoded if isinstance(decoded, list) else [decoded]


def decode_text_or_messages(row: Row, value: Any, column: str) -> Any:
    """Decode `value` if it is a string that encodes messages. Any other JSON in a string is text."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    if not ROLE_PATTERN.search(text):
        return value
    decoded = _decode_literal(text)
    if decoded is None:
        is_followed_by_text = re.search(r"\}\s*\]\s*[^\s,}\]]", text)
        if text[0] == "[" and MESSAGE_START_PATTERN.match(text) and not is_followed_by_text:
            raise row.make_error(f"{column} starts as a list of messages, but is invalid or truncated JSON")
        return value
    items = decoded if isinstance(decoded, list) else [decoded]
    has_messages = all(
        isinstance(item, dict)
        and (
            "messages" in item or (item.keys() & ROLE_KEYS and item.keys() & {*CONTENT_KEYS, *TOOL_CALL_KEYS})
        )
        for item in items
    )
    return decoded if has_messages else value


def _get_first(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """Return the first value that is not blank, else the first that is not null."""
    values = [fields[key] for key in keys if not is_null(fields.get(key))]
    return min(values, key=is_blank, default=None)


def parse_content(row: Row, content: object, description: str) -> str:
    """Parse a string, or a list of text parts."""
    if not isinstance(content, list):
        return row.convert_to_text(content, description)
    texts = []
    for part in content:
        text = part
        if isinstance(part, dict):
            part_type = part.get("type") or "text"
            text = _get_first(part, ("text", "refusal"))
            if part_type not in TEXT_PART_TYPES:
                raise row.make_error(
                    f"{description} has a content part of type {str(part_type)[:30]!r}. "
                    "Only text parts are supported: remove the part or the row"
                )
        if not isinstance(text, str):
            raise row.make_error(f"{description} has a content part without text")
        texts.append(text)
    # As in vLLM, which renders a list of parts for a text-only chat template.
    return row.convert_to_text("\n".join(texts), description)


def parse_tool_calls(row: Row, value: object, description: str) -> tuple[ToolCall, ...]:
    tool_calls = []
    for call in _decode_list(row, value, description):
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or is_blank(function.get("name")):
            raise row.make_error(f"a tool call in {description} has no function name")
        arguments = _get_first(function, ("arguments", "args", "parameters", "input")) or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        fields = (function["name"], arguments, call.get("id"))
        tool_calls.append(
            ToolCall(*(row.convert_to_text(field, f"a tool call in {description}") for field in fields))
        )
    return tuple(tool_calls)


def parse_tools(row: Row, value: object) -> tuple[str, ...]:
    """Return tool definitions in the OpenAI format, as JSON strings."""
    tools = []
    for tool in _decode_list(row, value, "tools"):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or is_blank(function.get("name")):
            raise row.make_error("an item of tools has no function name. Add `name`")
        function = {key: field for key, field in function.items() if key != "type"}
        tools.append(json.dumps({"type": "function", "function": function}, default=str))
    return tuple(tools)


def is_null_message(fields: object) -> bool:
    """Return whether `fields` is a message with a null content, and no tool call or reasoning."""
    return (
        isinstance(fields, dict)
        and _get_first(fields, CONTENT_KEYS) is None
        and is_blank(_get_first(fields, TOOL_CALL_KEYS + REASONING_KEYS))
    )


def parse_message(row: Row, fields: object, column: str) -> Message:
    description = f"a message in {column}"
    if not isinstance(fields, dict):
        raise row.make_error(f"{description} must be an object with a role and a content")
    role = str(_get_first(fields, ROLE_KEYS)).strip().lower()
    if role not in ROLES:
        raise row.make_error(
            f"the role of {description} must be system, user, assistant or tool, not {role[:20]!r}"
        )
    row.nested_fields.update(
        f"{column}[].{key}" for key in fields.keys() - MESSAGE_KEYS if not is_blank(fields[key])
    )
    content, tool_calls = _get_first(fields, CONTENT_KEYS), _get_first(fields, TOOL_CALL_KEYS)
    if role == "function_call":  # ShareGPT stores the call as the message's value
        content, tool_calls = "", content
    elif ROLES[role] == "tool" and not _is_content(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return Message(
        role=ROLES[role],
        content=parse_content(row, content, description),
        tool_calls=parse_tool_calls(row, tool_calls, column),
        tool_call_id=row.convert_to_text(fields.get("tool_call_id"), description),
        reasoning=parse_content(row, _get_first(fields, REASONING_KEYS), description),
    )


def _is_content(value: object) -> bool:
    """Distinguish a string or content parts from a tool's structured result."""
    if isinstance(value, list):
        part_types = (*TEXT_PART_TYPES, "image", "image_url", "input_image", "input_audio", "file")
        return any(isinstance(part, dict) and part.get("type") in part_types for part in value)
    return not isinstance(value, dict)


def parse_conversation(row: Row, value: object, column: str) -> Conversation:
    """Parse one message or a list of messages, none of which is null."""
    items = _decode_list(row, value, column)
    messages = tuple(parse_message(row, item, column) for item in items)
    if any(map(is_null_message, items)):
        raise row.make_error(
            f"a message in {column} has a null or missing content. Add it, or remove the row"
        )
    return messages
