"""The capabilities that a model can have. Callers depend on these protocols, never on a backend's class."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self, runtime_checkable

from msgspec import Struct

from forearm.core.config import EmbedConfig
from forearm.core.errors import InputError
from forearm.core.hashing import Fingerprinted
from forearm.core.records import ChatOptions, Completion, Conversation
from forearm.data.stop_condition import StopCondition
from forearm.engine.requests import ScoringRequest

if TYPE_CHECKING:
    from torch import Tensor

    from forearm.engine.lora import LoRAWeights
    from forearm.engine.model_runner import ModelRunner
    from forearm.models.chat_renderer import ChatRenderer


class SamplingParams(Struct, frozen=True):
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    stop_condition: StopCondition | None = None
    """Ends generation early. A backend may ignore it."""
    return_logprobs: bool = False
    """Requests `Completion.mean_logprob`. A backend may ignore it."""


class GenerationRequest(Struct, frozen=True):
    messages: Conversation
    sampling_params: SamplingParams
    prefill: str = ""
    """The start of the assistant's turn. The completion continues it and does not include it."""


class GenerationModel(Fingerprinted, Protocol):
    @property
    def deterministic_batch_size(self) -> int:
        """If a completion depends on its batch, the number of requests to submit together. Otherwise 0."""

    def with_chat_options(self, options: ChatOptions) -> Self:
        """Return this model as it is deployed with `options`. A model without options is auxiliary."""

    def supports_prefill(self) -> bool: ...

    def generate_unordered(self, requests: Sequence[GenerationRequest]) -> Iterator[tuple[int, Completion]]:
        """Yield each request's index and completion, in order of finishing."""


@runtime_checkable
class LogprobModel(GenerationModel, Protocol):
    @property
    def renderer(self) -> "ChatRenderer": ...

    def get_max_model_len(self) -> int: ...

    def encode_example(
        self, messages: Conversation, completion: Completion, prefill: str = ""
    ) -> ScoringRequest:
        """Tokenize a conversation so that exactly the tokens of `completion` are scored."""

    def compute_sequence_logprobs(
        self, requests: Sequence[ScoringRequest], description: str = "", stage_directory: Path | None = None
    ) -> list[float]:
        """Sum the log-probabilities of each request's scored tokens. `stage_directory` enables resuming."""

    def compute_mean_logprobs(
        self, requests: Sequence[ScoringRequest], description: str = "", stage_directory: Path | None = None
    ) -> list[float]:
        """Like `compute_sequence_logprobs`, divided by each request's `completion_length`."""


@runtime_checkable
class GradientModel(LogprobModel, Protocol):
    def compute_one_hot_gradients(self, request: ScoringRequest, start: int, stop: int) -> "Tensor":
        """Return d(logprob)/d(one-hot input) at positions `start:stop`, as [positions, vocab_size]."""


class EmbeddingModel(Fingerprinted, Protocol):
    def embed_texts(self, texts: Sequence[str], embed_config: EmbedConfig) -> "Tensor":
        """Return the pooled hidden states at `embed_config.layer`, as [texts, hidden_size] in float32."""


class TrainableModel(GradientModel, Protocol):
    @property
    def chat_options(self) -> ChatOptions | None: ...

    @property
    def adapters(self) -> "tuple[LoRAWeights, ...]": ...

    def activate_runner(self) -> "AbstractContextManager[ModelRunner]":
        """Load the base model if needed, and activate `adapters` on it until the context exits."""

    def with_adapter(self, adapter_directory: Path) -> Self:
        """Return the same base model with the adapter in `adapter_directory` instead of `adapters`."""

    def without_adapters(self) -> Self: ...

    def save_adapter(self, weights: "LoRAWeights", adapter_directory: Path) -> None:
        """Write `weights` as a PEFT adapter for this base model."""

    def verify_adapter(self, adapter_directory: Path) -> None:
        """Raise `ForearmError` unless plain transformers and PEFT reproduce the engine's logits."""

    def check_trainable(self) -> None:
        """Raise `InputError` if the model was loaded from an adapter that cannot be trained further."""

    def unload_other_models(self) -> None:
        """Free the memory of every other loaded model. They reload on their next use."""


def require_logprobs(model: GenerationModel, purpose: str) -> LogprobModel:
    if not isinstance(model, LogprobModel):
        raise InputError(f"{purpose} requires a model's weights, which an endpoint does not provide.")
    return model


def require_gradients(model: GenerationModel, purpose: str) -> GradientModel:
    if not isinstance(model, GradientModel):
        raise InputError(f"{purpose} requires a model's weights, which an endpoint does not provide.")
    return model
