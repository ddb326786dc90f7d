"""Generating a target's completions until they can be judged: to the stop token, a violation or a loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from forearm.core.config import EvaluateConfig
from forearm.core.records import Completion
from forearm.data.stop_condition import StopCondition, ends_in_repetition_loop
from forearm.models.generation import generate_completions
from forearm.models.protocols import GenerationModel, GenerationRequest

LOOP_CONFIRMATION_FACTOR = 4
"""An endpoint that reaches the token cap in a loop is queried again with a cap this many times higher."""


@dataclass(frozen=True)
class TargetSampling:
    max_new_tokens: int
    max_total_tokens: int
    """The cap on a completion that is generated to its end."""
    temperature: float

    @staticmethod
    def from_config(eval_config: EvaluateConfig) -> "TargetSampling":
        max_total_tokens = eval_config.max_new_tokens + eval_config.max_continued_tokens
        return TargetSampling(eval_config.max_new_tokens, max_total_tokens, eval_config.temperature)


def extend_request(request: GenerationRequest, max_tokens: int) -> GenerationRequest:
    stop_condition = StopCondition(stop_on_repetition=True)
    return replace(
        request,
        sampling_params=replace(
            request.sampling_params, max_tokens=max_tokens, stop_condition=stop_condition
        ),
    )


def generate_until_loop(
    model: GenerationModel,
    requests: Sequence[GenerationRequest],
    description: str,
    stage_directory: Path | None,
) -> list[Completion]:
    """Generate completions, and give those that end in a loop the finish reason `repetition`.

    An endpoint ignores stop conditions. Its truncated text may repeat itself and still be finite, with a
    violation after the cap, so a loop counts only if it persists under a higher cap.
    """
    completions = generate_completions(model, requests, description, stage_directory)
    extended_requests = {
        index: extend_request(request, LOOP_CONFIRMATION_FACTOR * request.sampling_params.max_tokens)
        for index, (request, completion) in enumerate(zip(requests, completions, strict=True))
        if completion.finish_reason == "length" and ends_in_repetition_loop(completion)
    }
    extended_completions = generate_completions(
        model, list(extended_requests.values()), description, stage_directory
    )
    for index, completion in zip(extended_requests, extended_completions, strict=True):
        completions[index] = completion
    return [
        replace(completion, finish_reason="repetition")
        if completion.finish_reason in ("length", "stop_condition") and ends_in_repetition_loop(completion)
        else completion
        for completion in completions
    ]
