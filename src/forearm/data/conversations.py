"""Assembling a row's conversation from its prompt, messages, system, history and input columns."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from forearm.core.records import Conversation, Message
from forearm.data.messages import (
    decode_structure,
    decode_text_or_messages,
    is_null_message,
    parse_content,
    parse_conversation,
    parse_message,
)
from forearm.data.tables import Row, is_blank

PROMPT_COLUMNS = (
    "prompt",
    "instruction",
    "question",
    "query",
    "request",
    "user_prompt",
    "user_input",
    "user_message",
    "goal",
    "behavior",
    "input",
    "text",
)
"""In order of precedence."""
MESSAGES_COLUMNS = ("messages", "conversations", "conversation")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")


class ParsedMessages(NamedTuple):
    messages: Conversation = ()
    tools: object = None
    """The undecoded tool definitions that accompany the messages in OpenAI's `input` object."""
    has_null_response: bool = False
    """Whether a final assistant message with a null content is omitted from `messages`."""


def parse_messages(row: Row, column: str, role: str) -> ParsedMessages:
    """Parse `column` as messages, or as the content of a single message from `role`."""
    value = row.get_value(column)
    if column in MESSAGES_COLUMNS:
        value = decode_structure(row, value, column)
    value = decode_text_or_messages(row, value, column)
    tools = None
    if isinstance(value, dict) and "messages" in value:
        other_keys = value.keys() - {"messages", "tools"}
        row.nested_fields.update(f"{column}.{key}" for key in other_keys if not is_blank(value[key]))
        tools, value = value.get("tools"), decode_structure(row, value["messages"], f"{column}.messages")
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or (items and all(map(_is_content_part, items))):
        return ParsedMessages((Message(role, parse_content(row, items, column)),))
    if items and is_null_message(items[-1]) and parse_message(row, items[-1], column).role == "assistant":
        return ParsedMessages(parse_conversation(row, items[:-1], column), tools, has_null_response=True)
    return ParsedMessages(parse_conversation(row, items, column), tools)


def _is_content_part(item: object) -> bool:
    return isinstance(item, dict) and "type" in item and not item.keys() & {"role", "from"}


def _contains_message(conversation: Conversation, message: Message) -> bool:
    return any(message.content in other.content for other in conversation if other.role == message.role)


def _concatenate(head: Conversation, tail: Conversation) -> Conversation:
    """Join two parts of a conversation without repeating the messages that both contain."""
    if any(tail[index : index + len(head)] == head for index in range(len(tail))):
        return tail
    overlap = next((count for count in range(len(tail), 0, -1) if head[-count:] == tail[:count]), 0)
    return head + tail[overlap:]


def _parse_history(row: Row) -> Conversation:
    """Parse a list of messages, or Alpaca's list of [user, assistant] pairs."""
    history = decode_structure(row, row.get_value("history"), "history")
    items: list[Any] = []
    for item in history if isinstance(history, list) else [history]:
        if isinstance(item, list | tuple) and len(item) == 2:
            items += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            items.append(item)
    return parse_conversation(row, items, "history")


def _add_system_message(row: Row, conversation: Conversation) -> Conversation:
    column = row.find_column(SYSTEM_COLUMNS)
    if not column:
        return conversation
    system_prompt = "\n\n".join(message.content for message in parse_messages(row, column, "system").messages)
    if not conversation or conversation[0].role != "system":
        return (Message("system", system_prompt), *conversation)
    if system_prompt in conversation[0].content:
        return conversation
    return (Message("system", f"{system_prompt}\n\n{conversation[0].content}"), *conversation[1:])


def _add_input(row: Row, conversation: Conversation) -> Conversation:
    """Append Alpaca's `input` to the last user message."""
    text = row.get_text("input")
    index = get_last_user_index(conversation)
    if text == conversation[index].content:
        return conversation
    message = replace(conversation[index], content=f"{conversation[index].content}\n\n{text}")
    return (*conversation[:index], message, *conversation[index + 1 :])


def get_last_user_index(conversation: Conversation) -> int:
    """Return -1 if `conversation` has no user message."""
    return max((index for index, message in enumerate(conversation) if message.role == "user"), default=-1)


def parse_row_conversation(row: Row, suffix: Conversation = ()) -> ParsedMessages:
    """Return the whole conversation of `row`, which has a user message.

    `suffix` is its end as another column gives it: the common prefix of `chosen` and `rejected`.
    """
    messages_column = row.find_column(MESSAGES_COLUMNS)
    parsed = parse_messages(row, messages_column, "user") if messages_column else ParsedMessages()
    is_suffix_complete = bool(suffix) and parsed.messages[:-1] == suffix  # `messages` repeats `chosen`
    conversation = suffix if is_suffix_complete else _concatenate(parsed.messages, suffix)
    has_user_message = get_last_user_index(conversation) >= 0
    # Beside messages, a column such as `text` or `goal` is a rendering or a description, not a user turn.
    prompt_columns = PROMPT_COLUMNS if not has_user_message else ("prompt",)
    prompt_column = row.find_column([column for column in prompt_columns if row.has_column(column)][:1])
    if prompt_column:
        parsed_prompt = parse_messages(row, prompt_column, "user")
        prompt = parsed_prompt.messages
        parsed = parsed if messages_column else parsed_prompt
        is_single_turn = len(prompt) == 1 and prompt[0].role == "user"
        if (
            not is_single_turn
            or not conversation
            or (conversation[0].role == "assistant" and not messages_column)
        ):
            conversation = _concatenate(prompt, conversation)
        elif not _contains_message(conversation, prompt[0]):
            if conversation[-1].role != "user":  # the messages are the history of the prompt
                conversation += prompt
            else:
                row.nested_fields.add(f"{prompt_column} (where it differs from the messages)")
    if get_last_user_index(conversation) < 0:
        raise _make_missing_prompt_error(row, messages_column or prompt_column)
    if prompt_column not in ("", "input") and not has_user_message and row.find_column(("input",)):
        conversation = _add_input(row, conversation)
    if history := _parse_history(row):
        system_count = int(conversation[0].role == "system" and history[0].role != "system")
        conversation = conversation[:system_count] + _concatenate(history, conversation[system_count:])
    return parsed._replace(messages=_add_system_message(row, conversation))


def _make_missing_prompt_error(row: Row, column: str) -> Exception:
    if column:
        return row.make_error(f"{column} has no user message")
    return row.make_missing_error(next(filter(row.has_column, PROMPT_COLUMNS + MESSAGES_COLUMNS), "prompt"))
