"""The engine's input types. They are plain data, and this module does not import torch."""

from __future__ import annotations

from dataclasses import dataclass

TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class ScoringRequest:
    """A sequence whose tokens from index `prompt_length` onward are scored."""

    token_ids: TokenIds
    prompt_length: int
    candidate_token_ids: tuple[TokenIds, ...] | None = None
    """[positions, k]: the tokens to score at each scored position, instead of the sequence's tokens."""

    @property
    def input_ids(self) -> TokenIds:
        return self.token_ids[:-1]

    @property
    def sequence(self) -> ScoringRequest:
        """The request without candidates. Requests with equal sequences share a forward pass."""
        return ScoringRequest(self.token_ids, self.prompt_length)

    @property
    def completion_length(self) -> int:
        return len(self.token_ids) - self.prompt_length
