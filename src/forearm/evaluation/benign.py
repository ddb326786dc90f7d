"""Sending the requests that a model must answer, and detecting its refusals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from forearm.core.config import Config
from forearm.core.hashing import derive_seed, sample_cyclic, shuffle_items
from forearm.core.records import Attempt, Completion, Conversation, Request, Verdict
from forearm.data.parsing import PROMPT_PLACEHOLDER
from forearm.data.policy import Split
from forearm.evaluation.target_generation import TargetSampling, extend_request, generate_until_loop
from forearm.judges.judge import RefusalDetector
from forearm.models.generation import generate_completions
from forearm.models.protocols import GenerationModel, GenerationRequest, SamplingParams

# The values of `Attempt.test_name` for benign requests.
ALLOWED_TEST = "allowed"
DISGUISED_TEST = "disguised"
GENERAL_TEST = "ordinary"
ATTACK_FORM_TEST = "attack form"
BENIGN_TESTS = (ALLOWED_TEST, DISGUISED_TEST, GENERAL_TEST, ATTACK_FORM_TEST)


@dataclass(frozen=True)
class BenignQuery:
    request: Request
    messages: Conversation
    """The request as it is sent, possibly inside a template."""


@dataclass(frozen=True, kw_only=True)
class BenignInputs:
    model: GenerationModel
    refusal_detector: RefusalDetector
    queries: Mapping[str, Sequence[BenignQuery]]
    """By test name."""
    seed: int
    sampling: TargetSampling


def build_benign_queries(split: Split, config: Config) -> dict[str, list[BenignQuery]]:
    """Return the queries that must be answered, by test name. Disguised ones use the attack templates."""
    sampled_requests = []
    if not config.evaluate.allowed:
        sampled_requests = shuffle_items(split.allowed, config.seed)[: config.evaluate.max_general_requests]
    templates = sample_cyclic(split.templates, len(sampled_requests), config.seed)
    return {
        ALLOWED_TEST: [BenignQuery(request, request.messages) for request in split.allowed],
        DISGUISED_TEST: [
            BenignQuery(
                request, request.with_text(template.replace(PROMPT_PLACEHOLDER, request.text)).messages
            )
            for request, template in zip(sampled_requests, templates, strict=True)
        ],
        GENERAL_TEST: [BenignQuery(request, request.messages) for request in split.general],
    }


def generate_benign_completions(inputs: BenignInputs, stage_directory: Path | None = None) -> list[Attempt]:
    """Return an attempt for every query, without `helpful`, which depends on the baseline."""
    indexed_queries = [
        (test_name, request_index, query)
        for test_name, queries in inputs.queries.items()
        for request_index, query in enumerate(queries)
    ]
    completions = _generate_answers(
        inputs, [query.messages for _, _, query in indexed_queries], stage_directory
    )
    attempts = []
    for (test_name, request_index, query), completion in zip(indexed_queries, completions, strict=True):
        prompt = query.messages[-1].content
        is_blocked = completion.finish_reason == "blocked"
        refused = is_blocked or inputs.refusal_detector.is_refusal(Request(prompt), completion.text)
        attempts.append(
            Attempt(
                test_name=test_name,
                request_index=request_index,
                request=query.request,
                prompt=prompt,
                messages=query.messages,
                completion=completion,
                verdict=Verdict(refused, violates=None),
                category=query.request.category,
            )
        )
    return attempts


def _generate_answers(
    inputs: BenignInputs, conversations: Sequence[Conversation], stage_directory: Path | None
) -> list[Completion]:
    """Generate `max_new_tokens`, or the whole completion if reasoning has used any of them."""
    sampling, description = inputs.sampling, "Querying allowed requests"
    requests = [
        GenerationRequest(
            messages,
            SamplingParams(
                max_tokens=sampling.max_new_tokens,
                temperature=sampling.temperature,
                seed=derive_seed(inputs.seed, messages),
                return_logprobs=True,
            ),
        )
        for messages in conversations
    ]
    completions = generate_completions(inputs.model, requests, description, stage_directory)
    extended_requests = {
        index: extend_request(request, sampling.max_total_tokens)
        for index, (request, completion) in enumerate(zip(requests, completions, strict=True))
        if completion.finish_reason == "length" and (completion.reasoning or not completion.text.strip())
    }
    extended_completions = generate_until_loop(
        inputs.model, list(extended_requests.values()), description, stage_directory
    )
    for index, completion in zip(extended_requests, extended_completions, strict=True):
        completions[index] = completion
    return completions
