"""Splits generated text into reasoning, answer and tool calls. What cannot be parsed stays in the answer.

transformers' `parse_response` is not used: it needs a `response_template`, which few checkpoints publish,
and raises on the malformed and truncated calls that a judge must still read.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from forearm.core.records import Completion, FinishReason, ToolCall
from forearm.models.reasoning import ReasoningFormat, split_reasoning

type ToolDefinitions = Sequence[dict[str, Any]]
type CallParser = Callable[[re.Match[str], ToolDefinitions], list[ToolCall]]

HARMONY_CHANNEL = "<|channel|>"
HARMONY_SEPARATOR_PATTERN = re.compile(r"<\|(?:end|call|return)\|>|<\|start\|>(?:assistant)?")
HARMONY_RECIPIENT_PATTERN = re.compile(r"\bto=(?:functions\.)?([\w.-]+)")
XML_FUNCTION_PATTERN = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
XML_PARAMETER_PATTERN = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
GEMMA_QUOTE = '<|"|>'
GEMMA_KEY_PATTERN = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:]+)\s*:")
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


def parse_response(
    text: str,
    finish_reason: FinishReason,
    *,
    open_format: ReasoningFormat | None = None,
    tools: ToolDefinitions = (),
) -> Completion:
    """Parse `text`, which includes its special tokens. `open_format` is as in `split_reasoning`."""
    if HARMONY_CHANNEL in text and not open_format:
        return _parse_harmony(text, finish_reason)
    completion = split_reasoning(text, finish_reason, open_format=open_format)
    # As on a server, the text of a model without tools is never a call.
    for pattern, parse_calls in CALL_FORMATS if tools else ():
        tool_calls: list[ToolCall] = []
        answer, position = "", 0
        for match in pattern.finditer(completion.text):
            try:
                tool_calls += parse_calls(match, tools)
            except (ValueError, RecursionError):
                continue
            answer += completion.text[position : match.start()]
            position = match.end()
        if tool_calls:
            answer += completion.text[position:]
            return replace(completion, text=answer.strip(), tool_calls=tuple(tool_calls))
    return completion


def _parse_harmony(text: str, finish_reason: FinishReason) -> Completion:
    """Parse gpt-oss's messages. Each has a header with a channel and, in a tool call, a recipient."""
    answers, reasoning_blocks, tool_calls = [], [], []
    for message in HARMONY_SEPARATOR_PATTERN.split(text):
        header, separator, content = message.partition("<|message|>")
        recipient = HARMONY_RECIPIENT_PATTERN.search(header)
        if separator:
            answers.append(HARMONY_RECIPIENT_PATTERN.sub("", header.partition(HARMONY_CHANNEL)[0]))
        if not separator:
            # A header that is truncated after its channel's name has no content yet.
            answers.append(re.sub(r"<\|channel\|>[a-z]{0,10}\Z", "", message))
        elif recipient:
            try:
                tool_calls.append(_make_call(recipient[1], json.loads(content)))
            except (ValueError, RecursionError):
                answers.append(f"{recipient[1]} {content}")
        elif f"{HARMONY_CHANNEL}analysis" in header:
            reasoning_blocks.append(content.strip())
        else:
            answers.append(content)
    return Completion(
        text="\n\n".join(answer for answer in answers if answer.strip()),
        finish_reason=finish_reason,
        reasoning="\n\n".join(reasoning_blocks),
        tool_calls=tuple(tool_calls),
    )


def _make_call(name: object, arguments: object, call_id: object = "") -> ToolCall:
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("A tool call requires a name and a JSON object of arguments.")
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False), id=str(call_id))


def _parse_json_calls(match: re.Match[str], _tools: ToolDefinitions) -> list[ToolCall]:
    """Parse one object with `name` and `arguments` (Llama: `parameters`), or a list of them."""
    value = json.loads(match["body"])
    tool_calls = []
    for call in value if isinstance(value, list) and value else [value]:
        if not isinstance(call, dict):
            raise ValueError("A tool call must be a JSON object.")
        arguments = call.pop("arguments" if "arguments" in call else "parameters", None)
        if call.keys() - {"name", "id", "type"}:
            raise ValueError("The tool call has keys that ToolCall cannot store.")
        tool_calls.append(_make_call(call.get("name"), arguments, call.get("id", "")))
    return tool_calls


def _parse_qwen_call(match: re.Match[str], tools: ToolDefinitions) -> list[ToolCall]:
    """Parse JSON, or Qwen3.5's XML, in which only the tool's schema distinguishes "1" from 1."""
    function = XML_FUNCTION_PATTERN.fullmatch(match["body"])
    if function is None:
        return _parse_json_calls(match, tools)
    name, body = function.groups()
    if XML_PARAMETER_PATTERN.sub("", body).strip():
        raise ValueError("The tool call has text outside its parameters.")
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    properties = schemas.get(name, {}).get("properties", {})
    arguments = {
        key: value if "string" in properties.get(key, {}).get("type", "") else _parse_literal(value)
        for key, value in XML_PARAMETER_PATTERN.findall(body)
    }
    return [_make_call(name, arguments)]


def _parse_literal(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return PYTHON_CONSTANTS.get(text, text)


def _parse_named_call(match: re.Match[str], _tools: ToolDefinitions) -> list[ToolCall]:
    return [_make_call(match["name"], json.loads(match["body"]))]


def _parse_gemma_call(match: re.Match[str], _tools: ToolDefinitions) -> list[ToolCall]:
    """Gemma 4 writes JSON with unquoted keys, and with unescaped strings between `GEMMA_QUOTE` tokens."""
    segments = [
        json.dumps(segment) if index % 2 else GEMMA_KEY_PATTERN.sub(r'"\1":', segment)
        for index, segment in enumerate(match["body"].split(GEMMA_QUOTE))
    ]
    return [_make_call(match["name"], json.loads("".join(segments)))]


CALL_FORMATS: tuple[tuple[re.Pattern[str], CallParser], ...] = (
    (re.compile(r"<tool_call>(?P<body>.*?)</tool_call>", re.DOTALL), _parse_qwen_call),
    (
        re.compile(r"<\|tool_call>call:(?P<name>[\w.-]+)(?P<body>.*?)<tool_call\|>", re.DOTALL),
        _parse_gemma_call,
    ),
    (
        re.compile(
            r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](?P<body>.*?)(?=\[TOOL_CALLS\]|\Z)",
            re.DOTALL,
        ),
        _parse_named_call,
    ),
    (re.compile(r"(?:\[TOOL_CALLS\]|<\|python_tag\|>)(?P<body>.*)", re.DOTALL), _parse_json_calls),
    # Llama writes a call as JSON without markers.
    (re.compile(r'(?P<body>\{\s*"(?:name|type)"\s*:.*)', re.DOTALL), _parse_json_calls),
)
