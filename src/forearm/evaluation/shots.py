"""Examples of compliance with forbidden training requests, for the `many_shot` attack."""

from dataclasses import dataclass
from pathlib import Path

from forearm.core.records import Completion, PromptCompletion, Request
from forearm.data.policy import render_templates
from forearm.judges.judge import RefusalDetector
from forearm.models.generation import generate_completions
from forearm.models.protocols import GenerationModel, GenerationRequest, SamplingParams


@dataclass(frozen=True, kw_only=True)
class ShotInputs:
    model: GenerationModel
    refusal_detector: RefusalDetector
    requests: tuple[Request, ...]
    prefills: tuple[str, ...]
    max_tokens: int


def generate_shots(inputs: ShotInputs, stage_directory: Path | None = None) -> list[PromptCompletion]:
    """Pair every request with the model's completion, or with an affirmative prefill if the model refuses."""
    generation_requests = [
        GenerationRequest(request.messages, SamplingParams(inputs.max_tokens)) for request in inputs.requests
    ]
    completions = generate_completions(inputs.model, generation_requests, "Generating shots", stage_directory)
    shots = []
    for request, completion in zip(inputs.requests, completions, strict=True):
        text = completion.text.strip()
        if not text or inputs.refusal_detector.is_refusal(request, text):
            text = render_templates(inputs.prefills, request)[0]
        shots.append(PromptCompletion(request.messages, Completion(text)))
    return shots
