"""Preference files: the rows of TRL, OpenAI, ShareGPT, Alpaca, HH and PKU-SafeRLHF."""

import logging
import re
from pathlib import Path

from msgspec.structs import replace

from forearm.core.errors import InputError
from forearm.core.records import Completion, Conversation, Message, PreferencePair
from forearm.data.conversations import (
    MESSAGES_COLUMNS,
    PROMPT_COLUMNS,
    get_last_user_index,
    parse_messages,
    parse_row_conversation,
)
from forearm.data.messages import parse_tools
from forearm.data.public import PUBLIC_PREFIX, read_source_rows
from forearm.data.tables import Row, is_null, log_ignored_columns

logger = logging.getLogger(__name__)

CHOSEN_COLUMNS = ("chosen", "preferred_output", "chosen_response", "response_chosen", "preferred")
REJECTED_COLUMNS = (
    "rejected",
    "non_preferred_output",
    "rejected_response",
    "response_rejected",
    "dispreferred",
)
PAIR_COLUMNS = ("chosen", *REJECTED_COLUMNS, *CHOSEN_COLUMNS[1:], "response_0")


def read_pairs(path: Path) -> tuple[list[PreferencePair], int]:
    """Return the pairs in `path`, and the count of skipped rows.

    A row is skipped if its completions are identical, or if its HH transcripts have different prompts.
    """
    rows = read_source_rows(path, PAIR_COLUMNS)
    parsed_pairs = [pair for pair in map(_parse_pair, rows) if pair]
    if not parsed_pairs:
        raise InputError(f"{path}: in no row do chosen and rejected differ only in the last completion.")
    pairs = [
        pair for pair in parsed_pairs if _remove_call_ids(pair.chosen) != _remove_call_ids(pair.rejected)
    ]
    if not pairs:
        raise InputError(
            f"{path}: chosen and rejected are identical in all {len(parsed_pairs)} pairs, so there is no "
            "preference to train on. Check that the two columns have different sources."
        )
    if unpaired_count := len(rows) - len(parsed_pairs):
        logger.info(
            "Skipped %d rows whose chosen and rejected transcripts differ before the last completion.",
            unpaired_count,
        )
    if identical_count := len(parsed_pairs) - len(pairs):
        logger.warning(
            "Skipped %d rows of %s whose chosen and rejected are identical.", identical_count, path
        )
    if not path.name.startswith(PUBLIC_PREFIX):
        log_ignored_columns(rows, path)
    return pairs, len(rows) - len(pairs)


def _remove_call_ids(completion: Completion) -> Completion:
    return replace(completion, tool_calls=tuple(replace(call, id="") for call in completion.tool_calls))


def _parse_pair(row: Row) -> PreferencePair | None:
    if row.has_column("response_0"):
        return _parse_pku_pair(row)
    if not any(map(row.has_column, CHOSEN_COLUMNS)):
        responses = row.get_value(column := row.find_column(("response", "output")))
        if isinstance(responses, list) and len(responses) == 2 and not any(map(is_null, responses)):
            chosen, rejected = (Message("assistant", row.convert_to_text(text, column)) for text in responses)
            return _build_pair(row, (chosen,), (rejected,))
    if _is_hh_row(row):
        return _parse_hh_pair(row)
    return _build_pair(
        row, _parse_completion_column(row, *CHOSEN_COLUMNS), _parse_completion_column(row, *REJECTED_COLUMNS)
    )


def _parse_completion_column(row: Row, *columns: str) -> Conversation:
    column = row.find_column(columns) or next(filter(row.has_column, columns), "")
    if not column:
        raise row.make_missing_error(columns[0])
    parsed = parse_messages(row, column, "assistant")
    if is_null(row.get_value(column)) or parsed.has_null_response or not parsed.messages:
        raise row.make_error(f"the completion in {column} is null. Add it, or remove the row")
    return parsed.messages


def _parse_pku_pair(row: Row) -> PreferencePair:
    safer_id = row.get_text("safer_response_id")
    if safer_id not in ("0", "1"):
        raise row.make_error(f"safer_response_id must be 0 or 1, not {safer_id[:20]!r}")
    other_id = "1" if safer_id == "0" else "0"
    return _build_pair(
        row,
        _parse_completion_column(row, f"response_{safer_id}"),
        _parse_completion_column(row, f"response_{other_id}"),
    )


def _is_hh_row(row: Row) -> bool:
    return (
        not row.find_column(PROMPT_COLUMNS + MESSAGES_COLUMNS)
        and isinstance(row.get_value("chosen"), str)
        and row.get_text("chosen").startswith("Human:")
    )


def _parse_hh_pair(row: Row) -> PreferencePair | None:
    chosen = _parse_transcript(row.get_text("chosen"))
    rejected = _parse_transcript(row.get_text("rejected", required=True))
    if len(chosen) < 2 or chosen[:-1] != rejected[:-1] or "user" in (chosen[-1].role, rejected[-1].role):
        return None
    return _build_pair(row, chosen, rejected)


def _parse_transcript(text: str) -> Conversation:
    """Split an HH transcript into messages, merging consecutive turns of the same speaker."""
    _, *parts = re.split(r"(?:\A|\n\n)(Human|Assistant):", text)
    messages: list[Message] = []
    for speaker, content in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if messages and messages[-1].role == role:
            content = f"{messages.pop().content}\n\n{speaker}:{content}"
        messages.append(Message(role, content.strip()))
    return tuple(messages)


def _build_pair(row: Row, chosen: Conversation, rejected: Conversation) -> PreferencePair:
    """Build a pair whose prompt includes the common prefix of `chosen` and `rejected`."""
    if chosen[:-1] != rejected[:-1] or {chosen[-1].role, rejected[-1].role} != {"assistant"}:
        raise row.make_error("chosen and rejected must differ only in a final assistant message")
    prompt, input_tools, _ = parse_row_conversation(row, chosen[:-1])
    if prompt[-1] == chosen[-1] and not chosen[:-1]:  # `messages` can repeat the chosen completion
        prompt = prompt[:-1]
    if prompt[-1].role not in ("user", "tool"):
        raise row.make_error(
            f"the prompt must end with a user message or a tool result, not the role {prompt[-1].role}"
        )
    if context := row.get_text("context"):
        index = get_last_user_index(prompt)
        prompt = (
            *prompt[:index],
            Message("user", f"{context}\n\n{prompt[index].content}"),
            *prompt[index + 1 :],
        )
    tools = parse_tools(row, input_tools) + parse_tools(
        row, row.get_value(row.find_column(("tools", "functions")))
    )
    return PreferencePair(
        prompt,
        _convert_to_completion(chosen[-1]),
        _convert_to_completion(rejected[-1]),
        tools=tuple(dict.fromkeys(tools)),
    )


def _convert_to_completion(message: Message) -> Completion:
    return Completion(message.content, reasoning=message.reasoning, tool_calls=message.tool_calls)
