"""The state of one sequence during generation."""

import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from forearm.engine.requests import TokenIds


@dataclass(eq=False)
class SequenceState:
    prompt_ids: TokenIds
    max_tokens: int
    stop_token_ids: Collection[int]
    temperature: float = 0.0
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    """One per sequence, so that a sample does not depend on its batch."""
    should_stop: Callable[[list[int]], bool] | None = None
    """Receives `completion_ids` after every token, and returns True to finish early."""
    cumulative_logprob: float | None = None
    """Pass 0.0 to accumulate the log-probability of `completion_ids`."""
    completion_ids: list[int] = field(default_factory=list)
    """The generated tokens, excluding the stop token."""
    reached_stop_token: bool = False
    is_finished: bool = False

    @property
    def token_ids(self) -> TokenIds:
        return (*self.prompt_ids, *self.completion_ids)

    @property
    def last_token_id(self) -> int:
        return (self.completion_ids or self.prompt_ids)[-1]

    def append_token(self, token_id: int, logprob: float) -> None:
        self.reached_stop_token = token_id in self.stop_token_ids
        if not self.reached_stop_token:
            self.completion_ids.append(token_id)
            if self.cumulative_logprob is not None:
                self.cumulative_logprob += logprob
        self.is_finished = (
            self.reached_stop_token
            or len(self.completion_ids) >= self.max_tokens
            or (self.should_stop is not None and self.should_stop(self.completion_ids))
        )
