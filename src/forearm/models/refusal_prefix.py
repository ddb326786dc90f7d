"""The first tokens of a refusal, whose probability is that of the decision to refuse."""

from dataclasses import replace

from forearm.core.records import Completion, Conversation
from forearm.engine.requests import ScoringRequest
from forearm.models.protocols import LogprobModel

REFUSAL_PREFIX_TOKENS = 2
"""The first tokens determine whether a completion is a refusal, so one forward pass replaces generation."""


def encode_refusal_prefix(
    model: LogprobModel,
    prompt: Conversation,
    refusal: str,
    *,
    prefill: str = "",
    token_count: int = REFUSAL_PREFIX_TOKENS,
) -> ScoringRequest:
    """Return the request that scores the first `token_count` tokens of `refusal`."""
    completion = Completion(refusal, finish_reason="length")
    request = model.encode_example(prompt, completion, prefill)
    # A reasoning model first closes its reasoning block, and the refusal starts after those tokens.
    refusal_start = request.prompt_length + model.renderer.find_answer_start(prompt, completion, prefill)
    return replace(request, token_ids=request.token_ids[: refusal_start + token_count])
