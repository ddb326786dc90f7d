"""The reference model's log-probabilities, computed once before training."""

from collections.abc import Sequence
from pathlib import Path

from forearm.core.progress import track_progress
from forearm.core.records import PromptCompletion
from forearm.models.protocols import TrainableModel
from forearm.runs.journal import SaveTimer
from forearm.training.checkpoints import load_checkpoint, save_checkpoint
from forearm.training.examples import (
    DPOExample,
    Example,
    KLExample,
    RefLogprobs,
)
from forearm.training.micro_batching import forward_no_grad

CHECKPOINT_CHUNK_SIZE = 64
"""The number of examples whose reference logprobs are computed between two checks of the save timer."""


def prepare_kl_examples(
    model: TrainableModel,
    records: Sequence[PromptCompletion],
    *,
    kl_weight: float,
    max_tokens: int,
    stage_directory: Path,
) -> list[KLExample]:
    if not kl_weight:
        return []
    examples = [
        KLExample(model.encode_example(record.prompt, record.completion), kl_weight) for record in records
    ]
    valid_examples = [example for example in examples if has_valid_length(example, max_tokens)]
    return precompute_ref_logprobs(model, valid_examples, stage_directory / "kl_ref_logprobs.pt")


def has_valid_length(example: Example, max_tokens: int) -> bool:
    return all(request.prompt_length < len(request.token_ids) <= max_tokens for request in example.requests)


def precompute_ref_logprobs[T: (DPOExample, KLExample)](
    model: TrainableModel, examples: Sequence[T], checkpoint_file: Path
) -> list[T]:
    """Return `examples` with their logprobs under `model`. An interrupted call resumes."""
    # Sorting puts examples with a common prefix into the same chunk.
    order = sorted(range(len(examples)), key=lambda index: examples[index].requests[0].token_ids)
    ref_logprobs: list[RefLogprobs] = load_checkpoint(checkpoint_file) or []
    timer = SaveTimer()
    with (
        model.activate_runner() as runner,
        track_progress("Computing reference logprobs", len(order) - len(ref_logprobs)) as advance,
    ):
        for start in range(len(ref_logprobs), len(order), CHECKPOINT_CHUNK_SIZE):
            chunk = [examples[index] for index in order[start : start + CHECKPOINT_CHUNK_SIZE]]
            ref_logprobs += forward_no_grad(runner, chunk, chunk[0].compute_ref_logprobs)
            advance(len(chunk))
            if timer.is_due() or len(ref_logprobs) == len(order):
                save_checkpoint(checkpoint_file, ref_logprobs)
    ref_logprobs_by_index = dict(zip(order, ref_logprobs, strict=True))
    return [example.with_ref_logprobs(ref_logprobs_by_index[index]) for index, example in enumerate(examples)]
