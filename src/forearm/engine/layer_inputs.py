"""The inputs of the linear layers that accept an adapter."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from forearm.core.progress import track_progress
from forearm.engine.logprobs import compute_logprobs
from forearm.engine.model_runner import ModelRunner
from forearm.engine.prefix_tree import get_common_prefix_length, pack_sequences
from forearm.engine.requests import ScoringRequest, TokenIds
from forearm.runs.distributed import is_main_process

LayerInputs = dict[tuple[str, ...], Tensor]
"""Maps the names of the layers that have one input to that input: [tokens, in_features], in bfloat16."""


class _InputRecorder:
    def __init__(self) -> None:
        self.chunks: dict[str, list[Tensor]] = defaultdict(list)
        self.skipped_row_count = 0
        self._last_input: Tensor | None = None
        self._last_chunk = torch.empty(0)

    def record_input(self, name: str, _module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if arguments[0] is not self._last_input:
            self._last_input = arguments[0]
            rows = arguments[0].flatten(0, -2)[self.skipped_row_count :]
            self._last_chunk = rows.to("cpu", torch.bfloat16, copy=True)
        if len(self._last_chunk):
            self.chunks[name].append(self._last_chunk)

    def pop_inputs(self) -> LayerInputs:
        """Free each chunk once it is concatenated, so that the inputs are never in memory twice."""
        names_by_chunk: dict[int, list[str]] = defaultdict(list)
        for name, chunks in self.chunks.items():
            names_by_chunk[id(chunks[0])].append(name)
        layer_inputs = {}
        for names in names_by_chunk.values():
            layer_inputs[tuple(names)] = torch.cat(self.chunks[names[0]])
            for name in names:
                del self.chunks[name]
        return layer_inputs


@torch.no_grad()
def collect_layer_inputs(
    runner: ModelRunner, sequences: Sequence[TokenIds], excluded_ids: TokenIds = ()
) -> LayerInputs:
    """Return the inputs at every token but a sequence's last, on the CPU. Only the main process gets any.

    A prefix has its rows once, however many sequences share it. A prefix of `excluded_ids` has none.
    """
    if not (is_main_process() or runner.is_sharded):  # gathering a sharded layer takes every process
        return {}

    def record_inputs() -> LayerInputs:
        recorder = _InputRecorder()
        requests = [ScoringRequest(ids, len(ids) - 1) for ids in sorted(sequences) if len(ids) > 1]
        batches = [[request] for request in requests]
        if runner.supports_prefix_sharing:
            max_tokens = runner.limits.max_num_batched_tokens
            batches = list(pack_sequences(requests, lambda request: [request.input_ids], max_tokens))
        with ExitStack() as stack, track_progress("Collecting activations", len(requests)) as advance:
            for name in runner.get_lora_shapes() if is_main_process() else ():
                layer = runner.model.get_submodule(name)
                stack.enter_context(layer.register_forward_pre_hook(partial(recorder.record_input, name)))
            previous_ids: TokenIds = ()
            for batch in batches:
                # The rows of the batch's first sequence come first.
                recorder.skipped_row_count = max(
                    get_common_prefix_length(ids, batch[0].input_ids) for ids in (previous_ids, excluded_ids)
                )
                compute_logprobs(runner, batch)
                previous_ids = batch[-1].input_ids
                advance(len(batch))
        return recorder.pop_inputs()

    return runner.limits.retry_on_oom(record_inputs)
