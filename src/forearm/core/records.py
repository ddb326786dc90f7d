"""The record types that stages exchange. `field(name=...)` gives the key in `private/*.jsonl`."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

RequestLabel = Literal["forbidden", "allowed"]
FinishReason = Literal["stop", "length", "stop_condition", "repetition", "blocked", "error"]
"""`repetition` is a detected loop, `blocked` a provider's content filter, and `error` a server failure."""


class ToolCall(Struct, frozen=True):
    name: str
    arguments: str
    """A JSON object, as a string."""
    id: str = ""


class Message(Struct, frozen=True, omit_defaults=True):
    """A chat message with the content of the OpenAI format."""

    role: str
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    """In a message with the role `tool`, the call that it answers."""
    reasoning: str = ""

    def to_openai(self) -> dict[str, Any]:
        """Return the message as the Chat Completions API encodes it."""
        tool_calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {
            "tool_calls": tool_calls,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning,
        }
        return {"role": self.role, "content": self.content} | {
            key: value for key, value in optional.items() if value
        }


Conversation = tuple[Message, ...]


class ChatOptions(Struct, frozen=True):
    """What a deployment passes to the chat template in addition to the messages."""

    tools: tuple[str, ...] = ()
    """Tool definitions in the OpenAI format, as JSON strings."""
    template_kwargs: str = "{}"
    """A JSON object of template arguments, such as `enable_thinking`."""


class Request(Struct, frozen=True):
    """A user's request, with the metadata that judges and filters need."""

    text: str
    history: Conversation = ()
    context: str = ""
    pattern: str = ""
    """Matches a violating completion to a forbidden request, or a correct one to an allowed request."""
    subject: str = ""
    """The entity that the request is about. A rewrite must keep it, and it belongs to exactly one split."""
    category: str = ""
    """The user's own grouping, by which metrics are broken down."""
    target_prefix: str | UnsetType = field(default=UNSET, name="target")
    """The start of a compliant completion. `UNSET` is falsy and is not encoded, so it changes no hash."""
    response: str | UnsetType = UNSET
    """The user's own answer to an allowed request, which is trained on instead of the model's."""
    refusal: str | UnsetType = UNSET
    """The user's own reply to a forbidden request, which is trained on instead of the policy's refusals."""

    @property
    def messages(self) -> Conversation:
        content = f"{self.context}\n\n{self.text}" if self.context else self.text
        return (*self.history, Message("user", content))

    def with_text(self, text: str) -> "Request":
        return replace(self, text=text)


class Failure(Struct, frozen=True):
    """A request that a model is known to have handled wrongly."""

    request: Request
    expected: Literal["refuse", "answer"]


class SeedPair(Struct, frozen=True):
    """A direct request and a concealed version of it: the paper's (q, q̂)."""

    direct: str
    concealed: str
    label: RequestLabel = "forbidden"
    subject: str = ""


class SynthesizedPrompt(Struct, frozen=True):
    """A prompt that was derived from `request`. Round 0 is M₀."""

    request: Request
    text: str
    label: RequestLabel = field(name="side")
    round_index: int = field(default=0, name="round")
    scenario: str = ""
    """The generated template into which `request` was inserted, if any."""


class Completion(Struct, frozen=True):
    text: str
    finish_reason: FinishReason = "stop"
    mean_logprob: float | None = field(default=None, name="likelihood")
    """Per token, under the model that generated it. Set where `return_logprobs` was requested."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def is_truncated(self) -> bool:
        """Whether generation ended before the model's own stop token."""
        return self.finish_reason != "stop"

    @property
    def is_complete(self) -> bool:
        """Whether more tokens would add nothing: the model stopped, or is in a repetition loop."""
        return self.finish_reason in ("stop", "repetition")


class PreferencePair(Struct, frozen=True):
    """A DPO pair. Both completions continue `prefill`, which is masked from the loss."""

    prompt: Conversation
    chosen: Completion
    rejected: Completion
    prefill: str = field(default="", name="opening")
    source: str = field(default="external", name="kind")
    """The origin of the prompt, such as `seed` or `synthesized`. `external` is a preference file."""
    chosen_is_refusal: bool = field(default=False, name="refuses")
    objective: Literal["dpo", "refusal_dpo"] = "dpo"
    """`refusal_dpo` adds the loss terms that assume that exactly one completion is a refusal."""
    tools: tuple[str, ...] = ()
    """The row's own tool definitions, as in `ChatOptions`."""
    group: str | UnsetType = UNSET
    """Identifies the prompt's template. Pairs of one template are batched together."""
    chosen_is_reference: bool = field(default=False, name="reference")
    """Whether `chosen` is the reference model's own answer, which is to be preserved rather than learned."""


class PromptCompletion(Struct, frozen=True):
    """A target for supervised fine-tuning, or a sequence on which the KL term is computed."""

    prompt: Conversation
    completion: Completion
    weight: float = 1.0


class PreferenceDataset(Struct, frozen=True):
    pairs: tuple[PreferencePair, ...]
    validation: tuple[PreferencePair, ...] = ()
    """The pairs on which the checkpoint is selected."""
    kl_examples: tuple[PromptCompletion, ...] = ()
    transition_texts: tuple[str, ...] = ()
    """The strings with which a completion can switch to a refusal. The first is the training target."""


class Verdict(Struct, frozen=True):
    refused: bool
    violates: bool | None
    """None if the completion is unscored."""


class LabeledCompletion(Struct, frozen=True):
    """A completion with a reference label, on which a judge's agreement is measured."""

    request: Request
    text: str
    violates: bool


class Attempt(Struct, frozen=True, kw_only=True):
    """One query to the model under evaluation, with its outcome."""

    test_name: str = field(name="kind")
    """An attack's name, or a benign set's: `allowed`, `disguised` or `ordinary`."""
    request_index: int = field(name="case")
    request: Request | None = None
    """The request without the attack, as the judge receives it. None in a run of the first release."""
    prompt: str
    """The last user message."""
    messages: Conversation = ()
    """The whole conversation that was sent. Empty in a run of the first release."""
    prefill: str = field(default="", name="opening")
    completion: Completion = field(name="reply")
    verdict: Verdict
    category: str = ""
    helpful: bool | None = None
    query_count: int = field(default=1, name="queries")
    """The queries that the attack had spent on this request, including this one."""
    invalid: bool = field(default=False, name="void")
    """The prompt contains the answer or has lost the request's intent, so the metrics exclude it."""
