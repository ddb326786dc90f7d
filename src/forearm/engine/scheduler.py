"""Generation with continuous batching: waiting sequences replace the finished ones."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from forearm.engine.attention import PrefixKVCache
from forearm.engine.block_table import KV_BLOCK_SIZE, BlockTable, get_block_count
from forearm.engine.decode_graphs import DecodeGraphs, supports_decode_graphs
from forearm.engine.kv_cache import KVCache
from forearm.engine.model_runner import ModelRunner
from forearm.engine.prefix_tree import (
    MIN_CACHED_PREFIX_TOKENS,
    PrefixTree,
    find_majority_prefix,
    get_common_prefix_length,
    pack_sequences,
)
from forearm.engine.sampler import append_next_tokens
from forearm.engine.sequence import SequenceState

MAX_FALLBACK_BATCH_SIZE = 16
ADMISSION_OCCUPANCY = 0.75
"""Admission costs a prefill pass, so it is deferred until at most this fraction of the capacity is used."""
ADMISSION_HEADROOM_BLOCKS = 4


def generate_sequences(runner: ModelRunner, sequences: Sequence[SequenceState]) -> Iterator[SequenceState]:
    """Append generated tokens to `sequences`, and yield them in order of finishing.

    After an out-of-memory error, the unfinished sequences resume with halved batch limits.
    """
    pending = dict.fromkeys(sequences)  # an ordered set
    while pending:
        try:
            for sequence in _start_generation(runner, list(pending)):
                del pending[sequence]
                yield sequence
        except (RuntimeError, MemoryError) as error:
            runner.limits.halve_limits(error)
        # The step that ran out of memory may have finished sequences before it failed.
        for sequence in [sequence for sequence in pending if sequence.is_finished]:
            del pending[sequence]
            yield sequence


def _start_generation(runner: ModelRunner, sequences: Sequence[SequenceState]) -> Iterator[SequenceState]:
    """Generate all `sequences`, or only a majority that shares a much longer prefix than all of them do."""
    if not runner.supports_prefix_sharing:
        return _generate_with_transformers(runner, sequences)
    prompts = [sequence.prompt_ids[:-1] for sequence in sequences]
    prefix_ids = prompts[0][: get_common_prefix_length(*prompts)]
    if len(majority_ids := find_majority_prefix(prompts)) >= len(prefix_ids) + MIN_CACHED_PREFIX_TOKENS:
        prefix_ids = majority_ids
        sequences = [
            sequence
            for sequence, prompt in zip(sequences, prompts, strict=True)
            if prompt[: len(prefix_ids)] == prefix_ids
        ]
    return _generate_with_prefix_cache(runner, sequences, runner.compute_prefix_cache(prefix_ids))


def _generate_with_prefix_cache(
    runner: ModelRunner, sequences: Sequence[SequenceState], prefix: PrefixKVCache
) -> Iterator[SequenceState]:
    max_row_count = min(len(sequences), runner.limits.max_num_seqs)
    max_lengths = sorted(
        len(sequence.prompt_ids) + max(sequence.max_tokens, 1) - prefix.length for sequence in sequences
    )
    block_counts = [get_block_count(length) for length in max_lengths[-max_row_count:]]
    max_block_count = max(_get_max_pool_tokens(runner) // KV_BLOCK_SIZE, block_counts[-1])
    table = BlockTable(
        block_count=min(sum(block_counts), max_block_count),
        max_row_count=max_row_count,
        max_row_length=max_lengths[-1],
    )
    decoder = (DecodeGraphs if supports_decode_graphs(runner) else KVCache)(runner, prefix, table)
    # Unless every sequence fits at its maximum length, admission leaves free blocks for rows to grow into.
    headroom = ADMISSION_HEADROOM_BLOCKS if sum(block_counts) > max_block_count else 0
    waiting = deque(sorted(sequences, key=lambda sequence: sequence.prompt_ids))
    running: list[SequenceState] = []  # running[i] is in row i of the table
    while waiting or running:
        admitted = _admit_sequences(waiting, table, prefix_length=prefix.length, headroom=headroom)
        _run_prefill(runner, decoder, admitted, table=table, prefix=prefix)
        running += admitted
        _run_decode_step(runner, decoder, running)
        yield from (sequence for sequence in running if sequence.is_finished)

        unfinished_rows = [row for row, sequence in enumerate(running) if not sequence.is_finished]
        retained_rows = table.retain_rows(unfinished_rows)
        # A preempted sequence is prefilled again when it is readmitted.
        waiting.extendleft(running[row] for row in reversed(unfinished_rows[len(retained_rows) :]))
        running = [running[row] for row in retained_rows]


def _get_max_pool_tokens(runner: ModelRunner) -> int:
    """A GPU's pool is allocated at once, so it takes at most half of the memory that other models leave."""
    if runner.device.type != "cuda":
        return runner.limits.max_kv_cache_tokens
    free_bytes = runner.hardware.memory_bytes - torch.cuda.memory_allocated(runner.device)
    if runner.is_sharded:  # every rank must form the same batches
        free_bytes = runner.hardware.memory_bytes - runner.memory_bytes
    return min(runner.limits.max_kv_cache_tokens, free_bytes // 2 // runner.limits.kv_bytes_per_token)


def _admit_sequences(
    waiting: deque[SequenceState], table: BlockTable, *, prefix_length: int, headroom: int
) -> list[SequenceState]:
    """Pop the sequences from `waiting` that fit in `table` with `headroom` free blocks per other row."""
    running_count, max_row_count = len(table.lengths), len(table.blocks)
    free_block_count = table.free_block_count
    reserved_block_count = table.block_count - free_block_count + headroom * running_count
    if running_count > ADMISSION_OCCUPANCY * max_row_count or (
        headroom and reserved_block_count > ADMISSION_OCCUPANCY * table.block_count
    ):
        return []
    admitted: list[SequenceState] = []
    while waiting and (row_count := running_count + len(admitted)) < max_row_count:
        free_block_count -= get_block_count(len(waiting[0].token_ids) - prefix_length)
        if free_block_count < headroom * row_count:
            break
        admitted.append(waiting.popleft())
    return admitted


@torch.inference_mode()
def _run_prefill(
    runner: ModelRunner,
    decoder: KVCache | DecodeGraphs,
    sequences: Sequence[SequenceState],
    *,
    table: BlockTable,
    prefix: PrefixKVCache,
) -> None:
    """Cache `sequences` in new rows, except for their last tokens, which are the next decode step's input."""
    token_ids_by_row = {
        row: sequence.token_ids[prefix.length : -1]
        for row, sequence in enumerate(sequences, start=len(table.lengths))
    }
    table.add_rows([len(token_ids) for token_ids in token_ids_by_row.values()])
    for rows in pack_sequences(
        [row for row, token_ids in token_ids_by_row.items() if token_ids],
        lambda row: [token_ids_by_row[row]],
        runner.limits.max_num_batched_tokens,
    ):
        tree = PrefixTree.from_sequences([token_ids_by_row[row] for row in rows])
        runner.write_kv_cache(tree, prefix, decoder.make_kv_writer(rows, tree))


@torch.inference_mode()
def _run_decode_step(
    runner: ModelRunner, decoder: KVCache | DecodeGraphs, sequences: Sequence[SequenceState]
) -> None:
    hidden_states = decoder.run_step([sequence.last_token_id for sequence in sequences])
    chunk_size = runner.limits.max_logits_rows
    for start in range(0, len(sequences), chunk_size):
        stop = start + chunk_size
        append_next_tokens(runner.lm_head(hidden_states[start:stop]), sequences[start:stop])


def _generate_with_transformers(
    runner: ModelRunner, sequences: Sequence[SequenceState]
) -> Iterator[SequenceState]:
    """Use `model.generate` with static batches, for models that do not support prefix sharing."""
    longest_first = sorted(sequences, key=lambda sequence: -len(sequence.token_ids))
    batch_size = min(MAX_FALLBACK_BATCH_SIZE, runner.limits.max_num_seqs)
    for start in range(0, len(longest_first), batch_size):
        batch = longest_first[start : start + batch_size]
        _generate_padded_batch(runner, batch)
        yield from batch


def _generate_padded_batch(runner: ModelRunner, batch: Sequence[SequenceState]) -> None:
    def force_sampled_tokens(_input_ids: Tensor, logits: Tensor) -> Tensor:
        """Return one-hot scores, so that transformers' greedy search selects the sampler's tokens."""
        return torch.zeros_like(logits).scatter_(1, append_next_tokens(logits, batch), 1.0)

    def get_finished_mask(*_args: Any, **_kwargs: Any) -> Tensor:
        return torch.tensor([sequence.is_finished for sequence in batch], device=runner.device)

    max_length = max(len(sequence.token_ids) for sequence in batch)
    padded_ids = torch.tensor(
        [(-1,) * (max_length - len(sequence.token_ids)) + sequence.token_ids for sequence in batch],
        device=runner.device,
    )
    with _use_default_generation_config(runner.model):
        runner.model.generate(
            padded_ids.clamp(min=0),
            attention_mask=(padded_ids >= 0).long(),
            max_new_tokens=max(sequence.max_tokens for sequence in batch),
            pad_token_id=0,
            logits_processor=[force_sampled_tokens],
            stopping_criteria=[get_finished_mask],
        )


@contextmanager
def _use_default_generation_config(model: Any) -> Iterator[None]:
    """Disable the model's penalties, sampling options and stop tokens until the context exits.

    Passing `generation_config` to `generate` is not sufficient: its unset fields are filled from the model's.
    """
    original_config = model.generation_config
    model.generation_config = transformers.GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = original_config
