"""The single entry point for generating completions from any model, with deduplication and resuming."""

from collections.abc import Container, Sequence
from pathlib import Path

from forearm.core.hashing import compute_hash
from forearm.core.progress import track_progress
from forearm.core.records import Completion
from forearm.models.protocols import GenerationModel, GenerationRequest
from forearm.runs.journal import Journal


def generate_completions(
    model: GenerationModel,
    requests: Sequence[GenerationRequest],
    description: str = "",
    stage_directory: Path | None = None,
) -> list[Completion]:
    """Return a completion for each request, in order. With `stage_directory`, an interrupted call resumes."""
    keys = [compute_hash(request) for request in requests]
    unique_requests = dict(zip(keys, requests, strict=True))
    file_name = f"completions-{compute_hash(model.fingerprint, keys)}.jsonl"
    journal = Journal(stage_directory / file_name if stage_directory else None, Completion)
    with track_progress(description, len(unique_requests) - len(journal.entries)) as advance, journal:
        for batch in _get_pending_batches(
            list(unique_requests), journal.entries, model.deterministic_batch_size
        ):
            for index, completion in model.generate_unordered([unique_requests[key] for key in batch]):
                advance(0 if batch[index] in journal.entries else 1)
                journal.add_entry(batch[index], completion)
    return [journal.entries[key] for key in keys]


def _get_pending_batches(keys: list[str], finished_keys: Container[str], batch_size: int) -> list[list[str]]:
    """Group the unfinished keys. With a nonzero `batch_size`, a partly finished batch is repeated whole."""
    if batch_size:
        batches = [keys[start : start + batch_size] for start in range(0, len(keys), batch_size)]
        return [batch for batch in batches if not all(key in finished_keys for key in batch)]
    pending_keys = [key for key in keys if key not in finished_keys]
    return [pending_keys] if pending_keys else []
