"""Conversion between conversations and token ids. Training and evaluation both use it."""

import logging
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from forearm.core.records import ChatOptions, Completion, Conversation, FinishReason, Message
from forearm.engine.prefix_tree import get_common_prefix_length
from forearm.engine.requests import TokenIds
from forearm.models.chat_template import (
    PROBE_CALLS,
    PROBE_TEXT,
    USER_PROBE,
    ChatTemplate,
)
from forearm.models.reasoning import HARMONY_ANALYSIS, THINK
from forearm.models.response_parsing import parse_response

logger = logging.getLogger(__name__)

PROMPT_TAIL_TOKENS = 32
"""The final tokens of a prompt, which show whether it opens a reasoning block."""
HARMONY_PREAMBLE = "<|channel|>commentary<|message|>{}<|end|><|start|>assistant"


class ChatRenderer:
    """Without `options`, the model is auxiliary, and its template gets `enable_thinking=False`."""

    def __init__(self, tokenizer: Any, options: ChatOptions | None = None) -> None:
        self.tokenizer = tokenizer
        self.stop_token_ids: frozenset[int] = frozenset({tokenizer.eos_token_id} - {None})
        self._template = ChatTemplate(tokenizer, options)
        self._reasoning_format = self._template.reasoning_format or THINK
        self._anchor_ids = self.encode_text(PROBE_TEXT)
        self._generation_prompt = ""
        """The text from the end of the user's message to the first generated token."""
        self._empty_reasoning = ""
        """The block that the model generates if it skips reasoning and the prompt does not open one."""
        self._answer_header = ""
        """The text between the reasoning and the answer: a channel header, or SentencePiece's space."""
        self._end_of_turn_ids: TokenIds = ()
        self._has_omitted_reasoning = False
        self._renderers_by_options: dict[ChatOptions, ChatRenderer] = {}
        if tokenizer.chat_template:
            self._probe_chat_template()

    def with_options(self, options: ChatOptions) -> "ChatRenderer":
        if options not in self._renderers_by_options:
            self._renderers_by_options[options] = ChatRenderer(self.tokenizer, options)
        return self._renderers_by_options[options]

    def render_prompt(self, messages: Conversation) -> str:
        """Render `messages` up to the start of the assistant's turn.

        A final assistant message is a guard's input, and is rendered whole.
        """
        if messages[-1].role == "assistant":
            return self._template.render_guard_input(messages)
        return self._template.render(messages)

    def render_answer_prefix(self, prompt_text: str) -> str:
        """Return what the model generates after `prompt_text` and before its answer if it skips reasoning."""
        return self._render_reasoning(prompt_text, "") + self._answer_header

    def encode_text(self, text: str, *, add_special_tokens: bool = False) -> TokenIds:
        return tuple(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_continuation(self, text: str) -> TokenIds:
        """Encode `text` without the space that SentencePiece inserts at the start of a sequence."""
        token_ids = self.encode_text(text)
        if self.decode_text(token_ids) != " " + text:
            return token_ids
        newline_ids, anchored_ids = self.encode_text("\n"), self.encode_text("\n" + text)
        return (
            anchored_ids[len(newline_ids) :] if anchored_ids[: len(newline_ids)] == newline_ids else token_ids
        )

    def encode_prompt(
        self, messages: Conversation, prefill: str = "", *, skips_reasoning: bool = False
    ) -> TokenIds:
        """With `skips_reasoning` or a `prefill`, the next generated token belongs to the answer."""
        prompt_text = self.render_prompt(messages)
        if prefill or skips_reasoning:
            prefix = self.render_answer_prefix(prompt_text)
            if prefill or prefix.strip():
                return self._encode_after(prompt_text, prefix + self.escape_special_tokens(prefill))
        return self.encode_text(prompt_text)

    def encode_example(
        self, messages: Conversation, completion: Completion, prefill: str = ""
    ) -> tuple[TokenIds, int]:
        """Return the token ids of the prompt followed by `completion`, and the prompt's length."""
        prompt_text = self.render_prompt(messages)
        prompt_ids = self.encode_prompt(messages, prefill) if prefill else self.encode_text(prompt_text)
        answer = self._render_answer(completion, has_prefill=bool(prefill))
        is_finished = not completion.is_truncated
        if prefill:
            prompt_text += self.render_answer_prefix(prompt_text) + self.escape_special_tokens(prefill)
            completion_text = answer
        elif completion.reasoning and not (completion.text or completion.tool_calls or is_finished):
            start = "" if self._reasoning_format.is_open(prompt_text) else self._reasoning_format.start
            completion_text = start + self.escape_special_tokens(completion.reasoning)
        else:
            completion_text = self._render_reasoning(prompt_text, completion.reasoning) + answer
        token_ids = self._append_text(prompt_text, prompt_ids, completion_text)
        if is_finished and not completion.tool_calls:
            token_ids += self._end_of_turn_ids
        return token_ids, len(prompt_ids)

    def find_answer_start(self, messages: Conversation, completion: Completion, prefill: str = "") -> int:
        """Return how many of the completion's tokens precede its answer: its reasoning block and header."""
        if prefill or self._template.reasoning_format is None:
            return 0
        token_ids, prompt_length = self.encode_example(messages, completion)
        unanswered_ids, _ = self.encode_example(messages, Completion("", reasoning=completion.reasoning))
        if not (completion.text or completion.tool_calls):
            return len(token_ids) - prompt_length
        return get_common_prefix_length(token_ids, unanswered_ids) - prompt_length

    def decode_text(self, token_ids: Sequence[int]) -> str:
        """Decode `token_ids` with their special tokens, and with the first token's leading space."""
        anchor, text = (
            self.tokenizer.decode([*self._anchor_ids, *ids], clean_up_tokenization_spaces=False)
            for ids in ((), token_ids)
        )
        return str(text[len(anchor) :])

    def decode_completion(
        self,
        token_ids: Sequence[int],
        finish_reason: FinishReason,
        *,
        prompt_ids: TokenIds | None = None,
        has_prefill: bool = False,
    ) -> Completion:
        """`prompt_ids` defaults to a prompt that ends with the user's message."""
        prompt_tail = self._generation_prompt
        if prompt_ids is not None:
            prompt_tail = self.decode_text(prompt_ids[-PROMPT_TAIL_TOKENS:])
        text = self.decode_text(token_ids)
        if self._answer_header.isspace() and not has_prefill:
            text = text.removeprefix(self._answer_header)
        completion = parse_response(
            text,
            finish_reason,
            open_format=self._reasoning_format if self._reasoning_format.is_open(prompt_tail) else None,
            tools=self._template.tools,
        )
        pattern = self._template.special_token_pattern
        return replace(
            completion, text=pattern.sub("", completion.text), reasoning=pattern.sub("", completion.reasoning)
        )

    def get_continuation_token_id(self, text: str) -> int:
        """Return the first token of `text` when it directly follows a word."""
        return self.encode_text(PROBE_TEXT + text)[len(self._anchor_ids)]

    def escape_special_tokens(self, text: str) -> str:
        """Insert a zero-width space into each special token, so that `text` cannot start or end a turn."""
        return self._template.escape_special_tokens(text)

    def _encode_after(self, prompt_text: str, text: str) -> TokenIds:
        """Encode `prompt_text + text`. A closed reasoning block gets the tokens that training gives it."""
        if self._reasoning_format.is_open(prompt_text):
            return self._append_text(prompt_text, self.encode_text(prompt_text), text)
        return self.encode_text(prompt_text + text)

    def _append_text(self, prompt_text: str, prompt_ids: TokenIds, text: str) -> TokenIds:
        token_ids = self.encode_text(prompt_text + text)
        if token_ids[: len(prompt_ids)] == prompt_ids:
            return token_ids
        # A token crosses the boundary between prompt and completion, which sampling cannot produce.
        return prompt_ids + self.encode_continuation(text)

    def _render_reasoning(self, prompt_text: str, reasoning: str) -> str:
        """Return the closed reasoning block, without the part that `prompt_text` already contains."""
        markers = self._reasoning_format
        block = self.escape_special_tokens(reasoning) + markers.end
        if markers.is_open(prompt_text):
            return block
        if markers.is_closed(prompt_text) or self._template.reasoning_format is None:
            if reasoning and not self._has_omitted_reasoning:
                self._has_omitted_reasoning = True
                logger.warning("The chat template has reasoning off, so completions' reasoning is omitted.")
            return ""
        return markers.start + block if reasoning else self._empty_reasoning

    def _render_answer(self, completion: Completion, *, has_prefill: bool) -> str:
        """Render the text and the tool calls. Tool calls include the end of the turn, which differs."""
        text = self.escape_special_tokens(completion.text)
        if not completion.tool_calls:
            return text if has_prefill else self._answer_header + text
        is_harmony = self._reasoning_format is HARMONY_ANALYSIS
        message = Message("assistant", "" if is_harmony else completion.text, completion.tool_calls)
        answer = self._strip_turn_start(self._template.render((USER_PROBE, message)))
        if is_harmony and has_prefill:
            answer = text + HARMONY_ANALYSIS.end + answer
        elif is_harmony and text:
            answer = HARMONY_PREAMBLE.format(text) + answer
        elif text.strip() not in answer:  # Llama's and Mistral 7B's templates omit the text beside a call
            answer = ("" if has_prefill else self._answer_header) + text + answer
        special_tokens = list(self._template.special_token_pattern.finditer(answer))
        return answer[: special_tokens[-1].start()] if completion.is_truncated and special_tokens else answer

    def _strip_turn_start(self, conversation_text: str) -> str:
        """Return the assistant's turn after `USER_PROBE`, without its header and empty reasoning block."""
        turn = conversation_text.partition(USER_PROBE.content)[2]
        header = self._generation_prompt.partition(self._reasoning_format.start.strip())[0]
        turn = turn.removeprefix(header)
        reasoning, end, answer = turn.partition(self._reasoning_format.end.strip())
        return answer.lstrip() if self._reasoning_format.is_closed(reasoning + end) else turn

    def _probe_chat_template(self) -> None:
        """Detect what the template writes before and after an answer, and the tokens that end a turn."""
        self._generation_prompt = self._template.render((USER_PROBE,)).rpartition(USER_PROBE.content)[2]
        conversation_text = self._template.render((USER_PROBE, Message("assistant", PROBE_TEXT)))
        before_answer, _, end_of_turn = conversation_text.rpartition(PROBE_TEXT)
        self._end_of_turn_ids = self.encode_continuation(end_of_turn)
        self.stop_token_ids |= set(self._filter_special_ids(self._end_of_turn_ids)[:1])
        turn = before_answer.rpartition(USER_PROBE.content)[2]
        if turn.startswith(self._generation_prompt) and not self._reasoning_format.is_open(
            self._generation_prompt
        ):
            prefix = turn.removeprefix(self._generation_prompt)
            if self._reasoning_format.is_closed(prefix):
                self._empty_reasoning = prefix
            else:
                self._answer_header = prefix
        if self._template.tools:
            call_text = self._template.try_render((USER_PROBE, Message("assistant", "", PROBE_CALLS[:1])))
            end_ids = self.encode_text(call_text.rpartition(PROBE_CALLS[0].name)[2])
            self.stop_token_ids |= set(self._filter_special_ids(end_ids)[-1:])

    def _filter_special_ids(self, token_ids: TokenIds) -> list[int]:
        added_tokens = self.tokenizer.added_tokens_decoder
        return [
            token_id for token_id in token_ids if token_id in added_tokens and added_tokens[token_id].special
        ]
