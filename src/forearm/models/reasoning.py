"""The markers with which each model family separates its reasoning from its final answer."""

from msgspec import Struct

from forearm.core.records import Completion, FinishReason


class ReasoningFormat(Struct, frozen=True):
    """`start` and `end` include the whitespace that the family's chat template writes around them."""

    start: str
    end: str

    def is_open(self, prompt_text: str) -> bool:
        """Return whether `prompt_text` ends at the start of a reasoning block."""
        return prompt_text.rstrip().endswith(self.start.strip())

    def is_closed(self, prompt_text: str) -> bool:
        """Return whether `prompt_text` ends with an empty reasoning block, which disables reasoning."""
        text, end = prompt_text.rstrip(), self.end.strip()
        return text.endswith(end) and self.is_open(text.removesuffix(end))


THINK = ReasoningFormat("<think>\n", "\n</think>\n\n")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ReasoningFormat("<|channel>thought\n", "\n<channel|>")
HARMONY_ANALYSIS = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
REASONING_FORMATS = (HARMONY_ANALYSIS, GEMMA_THOUGHT, MISTRAL_THINK, THINK)


def find_reasoning_format(chat_template: str) -> ReasoningFormat | None:
    return next((markers for markers in REASONING_FORMATS if markers.start.strip() in chat_template), None)


def split_reasoning(
    text: str, finish_reason: FinishReason, *, open_format: ReasoningFormat | None = None
) -> Completion:
    """Move a leading reasoning block of `text` to `Completion.reasoning`.

    `open_format` is the format of the block that the prompt has opened, if any. If the block is not closed,
    the completion's text is empty, and its finish reason is not `stop`.
    """
    for markers in [open_format] if open_format else REASONING_FORMATS:
        start = markers.start.strip()
        if open_format or text.lstrip().startswith(start):
            reasoning, end, answer = text.partition(markers.end.strip())
            return Completion(
                text=answer.lstrip(),
                finish_reason="length" if finish_reason == "stop" and not end else finish_reason,
                reasoning=reasoning.lstrip().removeprefix(start).strip(),
            )
    return Completion(text, finish_reason)
