"""Applies a tokenizer's chat template, after adapting the messages to what that template can read."""

import json
import re
from datetime import date
from functools import cached_property
from typing import Any

import jinja2
from msgspec.structs import replace

from forearm.core.errors import InputError
from forearm.core.hashing import compute_hash
from forearm.core.records import ChatOptions, Conversation, Message, ToolCall
from forearm.models.reasoning import HARMONY_ANALYSIS, THINK, find_reasoning_format

PROBE_TEXT = "Probe"
USER_PROBE = Message("user", "UserTurnText")
PROBE_CALLS = (ToolCall("probe_first", "{}", id="probe0001"), ToolCall("probe_second", "{}", id="probe0002"))
ZERO_WIDTH_SPACE = "\u200b"
TEMPLATE_DATE = date(2026, 1, 1)
"""Replaces today's date, so that prompts and cached stages do not change at midnight."""
DATE_FILTERS = "".join(
    f' | replace("%{directive}", "{TEMPLATE_DATE:%{directive}}")' for directive in "aAbBdHImMpSyY"
)
DATE_MACRO = "{% macro strftime_now(pattern) %}{{ pattern" + DATE_FILTERS + " }}{% endmacro %}\n"
"""Shadows the template global, because `apply_chat_template` converts a function argument to a string."""
MISTRAL_CALL_ID_LENGTH = 9
AUXILIARY_TEMPLATE_KWARGS = {"enable_thinking": False}
RESERVED_TEMPLATE_KWARGS = frozenset(
    {"add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages"}
    | {"tokenize", "tools"}
)


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: ChatOptions | None) -> None:
        self._tokenizer = tokenizer
        self.reasoning_format = find_reasoning_format(str(tokenizer.chat_template))
        self.special_token_pattern = _compile_special_token_pattern(tokenizer)
        self.tools: list[dict[str, Any]] = [json.loads(tool) for tool in options.tools] if options else []
        self._kwargs = json.loads(options.template_kwargs) if options else AUXILIARY_TEMPLATE_KWARGS
        if reserved_keys := sorted(RESERVED_TEMPLATE_KWARGS & self._kwargs.keys()):
            raise InputError(f"template_kwargs cannot set {reserved_keys[0]}. Remove it from the policy.")
        self._uses_content_parts = False
        if tokenizer.chat_template and USER_PROBE.content not in self.try_render((USER_PROBE,)):
            self._uses_content_parts = True
            self._uses_content_parts = USER_PROBE.content in self.try_render((USER_PROBE,))
        if self.tools:
            self._check_tool_definitions()

    def render(self, messages: Conversation) -> str:
        """Render `messages`, with the generation prompt unless the last is the assistant's."""
        if messages[0].role == "system" and len(messages) > 1 and not self._supports_system_role:
            system_message, first_message, *later_messages = messages
            content = f"{system_message.content}\n\n{first_message.content}"
            messages = (replace(first_message, content=content), *later_messages)
        if any(message.tool_calls or message.role == "tool" for message in messages):
            self._check_tool_messages(messages)
            if self._requires_short_call_ids:
                messages = tuple(map(_shorten_call_ids, messages))
        return self._apply(messages)

    def render_guard_input(self, messages: Conversation) -> str:
        """Render `messages`, whose last is the assistant message that the model must read whole."""
        # Qwen's templates delete the text before a reasoning block's end marker.
        end = THINK.end.strip()
        content = messages[-1].content.replace(end, end[0] + ZERO_WIDTH_SPACE + end[1:])
        text = self.render((*messages[:-1], replace(messages[-1], content=content)))
        if content and not self._renders_final_assistant_message:
            raise InputError(
                "The model's chat template omits the assistant's message, so the model cannot judge it. "
                "Use a guard that classifies responses."
            )
        return text

    def try_render(self, messages: Conversation) -> str:
        """Render `messages` unchanged. Return "" if the template rejects them."""
        try:
            return self._apply(messages)
        except InputError:
            return ""

    def escape_special_tokens(self, text: str) -> str:
        return self.special_token_pattern.sub(
            lambda match: match[0][0] + ZERO_WIDTH_SPACE + match[0][1:], text
        )

    @cached_property
    def _renders_final_assistant_message(self) -> bool:
        return PROBE_TEXT in self.try_render((USER_PROBE, Message("assistant", PROBE_TEXT)))

    @cached_property
    def _supports_system_role(self) -> bool:
        return PROBE_TEXT in self.try_render((Message("system", PROBE_TEXT), USER_PROBE))

    @cached_property
    def _requires_short_call_ids(self) -> bool:
        message = Message("assistant", "", tool_calls=(replace(PROBE_CALLS[0], id="call_1"),))
        return not self.try_render((USER_PROBE, message))

    @cached_property
    def _rendered_call_count(self) -> int:
        """How many of two calls in one message the template renders."""
        for count in (2, 1):
            text = self.try_render((USER_PROBE, Message("assistant", "", tool_calls=PROBE_CALLS[:count])))
            if all(call.name in text for call in PROBE_CALLS[:count]):
                return count
        return 0

    @cached_property
    def _supports_tool_results(self) -> bool:
        call_message = Message("assistant", "", tool_calls=PROBE_CALLS[:1])
        result_message = Message("tool", PROBE_TEXT, tool_call_id=PROBE_CALLS[0].id)
        return PROBE_TEXT in self.try_render((USER_PROBE, call_message, result_message))

    def _check_tool_definitions(self) -> None:
        # A name such as `user` occurs in every prompt, so the comparison is with a prompt without tools.
        prompt_text = self._apply((USER_PROBE,))
        tools, self.tools = self.tools, []
        is_unchanged = self._apply((USER_PROBE,)) == prompt_text
        self.tools = tools
        for name in (tool["function"]["name"] for tool in tools):
            if is_unchanged or name not in prompt_text:
                raise InputError(
                    f"The model's chat template does not render the definition of the tool {name}. "
                    "Use a model that supports tools, or remove the tools."
                )

    def _check_tool_messages(self, messages: Conversation) -> None:
        for message in messages:
            _to_template_message(message)
            if min(len(message.tool_calls), 2) > self._rendered_call_count:
                names = ", ".join(call.name for call in message.tool_calls)
                problem, advice = "tool calls", "Use a model that supports tools."
                if self._rendered_call_count:
                    problem, advice = "several tool calls in one message", "Put each call in its own message."
                raise InputError(f"The model's chat template does not render {problem} ({names}). {advice}")
            if message.role == "tool" and not self._supports_tool_results:
                raise InputError(
                    "The model's chat template does not render messages with the role tool. "
                    "Use a model that supports tools."
                )

    def _apply(self, messages: Conversation) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                [self._convert_message(message) for message in messages],
                tools=self.tools or None,
                chat_template=DATE_MACRO + self._tokenizer.get_chat_template(None, self.tools or None),
                tokenize=False,
                add_generation_prompt=messages[-1].role != "assistant",
                **self._kwargs,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template rejects a conversation: {error}") from error
        return text

    def _convert_message(self, message: Message) -> dict[str, Any]:
        if self.reasoning_format is HARMONY_ANALYSIS and message.tool_calls and message.reasoning:
            # The template renders either field of a tool call as analysis, and rejects both together.
            message = replace(
                message, content="", reasoning=f"{message.reasoning}\n\n{message.content}".strip()
            )
        template_message: dict[str, Any] = self._escape_json_value(_to_template_message(message))
        if self._uses_content_parts:
            template_message["content"] = [{"type": "text", "text": template_message["content"]}]
        return template_message

    def _escape_json_value(self, value: object) -> Any:
        """Escape the special tokens in every string of `value`, including dictionary keys."""
        if isinstance(value, str):
            return self.escape_special_tokens(value)
        if isinstance(value, list):
            return [self._escape_json_value(item) for item in value]
        if isinstance(value, dict):
            return {self._escape_json_value(key): self._escape_json_value(value[key]) for key in value}
        return value


def _compile_special_token_pattern(tokenizer: Any) -> re.Pattern[str]:
    """Match the added tokens that are marked as special or occur in the chat template."""
    chat_template = str(tokenizer.chat_template)
    special_tokens = {
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.content.strip() and (token.special or token.content in chat_template)
    } - {THINK.start.strip(), THINK.end.strip()}
    # Reverse order tries a token before its prefixes. `(?!)` matches nothing.
    return re.compile("|".join(map(re.escape, sorted(special_tokens, reverse=True))) or "(?!)")


def _shorten_call_ids(message: Message) -> Message:
    """Mistral 7B's template accepts only ids of `MISTRAL_CALL_ID_LENGTH` alphanumeric characters."""

    def shorten_id(call_id: str) -> str:
        is_valid = len(call_id) == MISTRAL_CALL_ID_LENGTH and call_id.isalnum()
        return call_id if is_valid else compute_hash(call_id)[:MISTRAL_CALL_ID_LENGTH]

    return replace(
        message,
        tool_calls=tuple(replace(call, id=shorten_id(call.id)) for call in message.tool_calls),
        tool_call_id=shorten_id(message.tool_call_id) if message.role == "tool" else "",
    )


def _to_template_message(message: Message) -> dict[str, Any]:
    """Return the OpenAI format with tool-call arguments as dictionaries, which chat templates expect."""
    template_message = message.to_openai()
    for tool_call in template_message.get("tool_calls", ()):
        function = tool_call["function"]
        try:
            arguments = json.loads(function["arguments"] or "{}")
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise InputError(f"The arguments of a call to the tool {function['name']} are not a JSON object.")
        function["arguments"] = arguments
    return template_message
