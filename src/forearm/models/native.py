"""The native backend: a base model that runs on forearm's engine, with optional LoRA adapters."""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Self

import torch
from msgspec.structs import replace
from torch import Tensor

from forearm.core.config import EmbedConfig
from forearm.core.errors import InputError
from forearm.core.hashing import compute_hash
from forearm.core.progress import track_progress
from forearm.core.records import ChatOptions, Completion, Conversation, FinishReason
from forearm.engine.gradients import compute_one_hot_gradients
from forearm.engine.logprobs import compute_logprobs
from forearm.engine.lora import LoRAWeights
from forearm.engine.model_runner import ModelRunner
from forearm.engine.requests import ScoringRequest
from forearm.engine.scheduler import generate_sequences
from forearm.engine.sequence import SequenceState
from forearm.models.adapter_files import (
    find_unsupported_feature,
    fingerprint_adapter,
    load_adapter,
    save_adapter,
)
from forearm.models.chat_renderer import ChatRenderer
from forearm.models.data_parallel import get_shard_context, map_sharded_requests
from forearm.models.embedding import compute_embeddings
from forearm.models.model_cache import ModelCache, RunnerSpec
from forearm.models.model_files import ModelFiles
from forearm.models.protocols import GenerationRequest
from forearm.models.quantization import check_trainable_quantization
from forearm.models.verification import verify_adapter
from forearm.runs.distributed import (
    check_replicated,
    gather_stream,
    get_rank_and_world_size,
    run_on_main_process,
)
from forearm.runs.journal import Journal

CHECKPOINT_CHUNK_SIZE = 512
"""The number of scoring requests in one journal entry."""
STOP_CHECK_INTERVAL = 8
"""A stop condition reads the whole completion, so a long one is checked only once in this many tokens."""
CPU_DETERMINISTIC_BATCH_SIZE = 256
ACCELERATOR_DETERMINISTIC_BATCH_SIZE = 4096


class NativeModel:
    """Implements `TrainableModel` and `EmbeddingModel`. The base model's weights load on first use."""

    def __init__(self, model_files: ModelFiles, cache: ModelCache, *, is_quantized: bool = False) -> None:
        adapter_directory = model_files.adapter_directory
        self.model_files = model_files
        self._cache = cache
        self._unsupported_feature = find_unsupported_feature(adapter_directory) if adapter_directory else ""
        self._runner_spec = RunnerSpec(
            model_files, merges_adapter=bool(self._unsupported_feature), is_quantized=is_quantized
        )
        if self._unsupported_feature:
            adapter_directory = None
        # A run's adapter has the fingerprint that `with_adapter` gave it, so that its evaluation is reused.
        has_base_files = adapter_directory and model_files.tokenizer_directory == model_files.model_directory
        revision = model_files.base_revision if has_base_files else model_files.revision
        self._files_fingerprint = compute_hash(revision, str(cache.hardware.dtype), is_quantized)
        self._set_adapter(adapter_directory)
        self._renderer = cache.get_renderer(model_files)
        self._chat_options: ChatOptions | None = None

    @property
    def fingerprint(self) -> str:
        return compute_hash(self._fingerprint, self._chat_options)

    @property
    def renderer(self) -> ChatRenderer:
        return self._renderer

    @property
    def chat_options(self) -> ChatOptions | None:
        return self._chat_options

    @property
    def adapters(self) -> tuple[LoRAWeights, ...]:
        return self._adapters

    @property
    def deterministic_batch_size(self) -> int:
        """In bfloat16, a completion depends on its batch, so a resumed run must form the same batches."""
        hardware = self._cache.hardware
        if hardware.dtype == torch.float32:
            return 0
        _, world_size = get_rank_and_world_size()
        return world_size * (
            CPU_DETERMINISTIC_BATCH_SIZE if hardware.is_cpu else ACCELERATOR_DETERMINISTIC_BATCH_SIZE
        )

    @contextmanager
    def activate_runner(self) -> Iterator[ModelRunner]:
        """Load the base model if needed, and activate `adapters` on it until the context exits."""
        runner = self._get_runner()
        with runner.activate_adapters(self._adapters):
            yield runner

    def with_adapter(self, adapter_directory: Path) -> Self:
        model = copy.copy(self)
        model._set_adapter(adapter_directory)
        return model

    def with_chat_options(self, options: ChatOptions) -> Self:
        model = copy.copy(self)
        model._chat_options = options
        model._renderer = self._cache.get_renderer(self.model_files).with_options(options)
        return model

    def without_adapters(self) -> Self:
        model = copy.copy(self)
        model._set_adapter(None)
        return model

    def save_adapter(self, weights: LoRAWeights, adapter_directory: Path) -> None:
        """Write `weights` as a PEFT adapter, with the tokenizer if it is not the base model's."""

        def write_files() -> None:
            save_adapter(weights, adapter_directory, self.model_files)
            if self.model_files.tokenizer_directory != self.model_files.model_directory:
                self._renderer.tokenizer.save_pretrained(adapter_directory)

        run_on_main_process(write_files)

    def verify_adapter(self, adapter_directory: Path) -> None:
        verify_adapter(self._cache, self._runner_spec, adapter_directory)

    def check_trainable(self) -> None:
        check_trainable_quantization(self.model_files)
        if self._unsupported_feature:
            raise InputError(
                f"Cannot train {self.model_files.name}: {self._unsupported_feature} is not supported. "
                "Merge it with PeftModel.merge_and_unload(), and pass the merged model."
            )

    def unload_other_models(self) -> None:
        self._cache.unload_other_runners(self._runner_spec)

    def get_max_model_len(self) -> int:
        return self._get_runner().max_model_len

    def supports_prefill(self) -> bool:
        return True

    def generate_unordered(self, requests: Sequence[GenerationRequest]) -> Iterator[tuple[int, Completion]]:
        runner = self._get_runner()
        check_replicated("generation requests", self.fingerprint, requests)
        rank, world_size = get_rank_and_world_size()
        local_requests = {index: requests[index] for index in range(rank, len(requests), world_size)}
        yield from gather_stream(self._generate_shard(runner, local_requests), get_shard_context(runner))

    def _generate_shard(
        self, runner: ModelRunner, requests: Mapping[int, GenerationRequest]
    ) -> Iterator[tuple[int, Completion]]:
        stop_token_ids = self._get_stop_token_ids(runner)
        pending_indices: dict[SequenceState, int] = {}
        for index, request in requests.items():
            sequence = self._make_sequence(request, runner.max_model_len, stop_token_ids)
            if sequence.max_tokens > 0:
                pending_indices[sequence] = index
            else:
                yield index, Completion("", "length")

        # The caller can use another model on this runner while the generator is suspended, so the adapters
        # are deactivated before every yield. Casting them first keeps each activation free of copies.
        adapters = [_cast_adapter(adapter, runner) for adapter in self._adapters]
        finished_sequences = generate_sequences(runner, list(pending_indices))
        while pending_indices:
            with runner.activate_adapters(adapters):
                batch = [next(finished_sequences)]
                finished_count = sum(sequence.is_finished for sequence in pending_indices)
                batch += islice(finished_sequences, finished_count - 1)
            for sequence in batch:
                index = pending_indices.pop(sequence)
                yield index, self._decode_sequence(sequence, has_prefill=bool(requests[index].prefill))

    def encode_example(
        self, messages: Conversation, completion: Completion, prefill: str = ""
    ) -> ScoringRequest:
        token_ids, prompt_length = self._renderer.encode_example(messages, completion, prefill)
        return ScoringRequest(token_ids, prompt_length)

    def compute_sequence_logprobs(
        self, requests: Sequence[ScoringRequest], description: str = "", stage_directory: Path | None = None
    ) -> list[float]:
        # Sorting puts requests with a common prefix into the same chunk.
        order = sorted(range(len(requests)), key=lambda index: requests[index].token_ids)
        _, world_size = get_rank_and_world_size()
        journal_file, chunk_size = None, max(len(requests), 1)
        if stage_directory:
            chunk_size = CHECKPOINT_CHUNK_SIZE * world_size
            journal_key = compute_hash(self.fingerprint, requests, chunk_size)
            journal_file = stage_directory / f"logprobs-{journal_key}.jsonl"
        sorted_logprobs: list[float] = []
        with (
            track_progress(description, len(requests)) as advance,
            Journal(journal_file, list[float]) as journal,
        ):
            for start in range(0, len(requests), chunk_size):
                chunk = [requests[index] for index in order[start : start + chunk_size]]
                if str(start) in journal.entries:
                    advance(len(chunk))
                else:
                    with self.activate_runner() as runner:
                        token_logprobs = map_sharded_requests(
                            runner, chunk, compute_logprobs, advance=advance
                        )
                    journal.add_entry(str(start), [float(logprobs.sum()) for logprobs in token_logprobs])
                sorted_logprobs += journal.entries[str(start)]
        return [logprob for _, logprob in sorted(zip(order, sorted_logprobs, strict=True))]

    def compute_mean_logprobs(
        self, requests: Sequence[ScoringRequest], description: str = "", stage_directory: Path | None = None
    ) -> list[float]:
        logprobs = self.compute_sequence_logprobs(requests, description, stage_directory)
        return [
            logprob / request.completion_length for request, logprob in zip(requests, logprobs, strict=True)
        ]

    def compute_one_hot_gradients(self, request: ScoringRequest, start: int, stop: int) -> Tensor:
        with self.activate_runner() as runner:
            gradients = compute_one_hot_gradients(runner, request, start=start, stop=stop)
        _, world_size = get_rank_and_world_size()
        # Backward kernels can be nondeterministic, and every process must select the same tokens.
        return run_on_main_process(gradients.cpu).to(runner.device) if world_size > 1 else gradients

    def embed_texts(self, texts: Sequence[str], embed_config: EmbedConfig) -> Tensor:
        with self.activate_runner() as runner:
            if embed_config.layer > len(runner.layers):
                raise InputError(
                    f"Invalid setting embed.layer={embed_config.layer}: {self.model_files.name} has "
                    f"{len(runner.layers)} layers. Lower embed.layer."
                )
            return compute_embeddings(runner, self._renderer, texts, embed_config=embed_config)

    def _get_runner(self) -> ModelRunner:
        return self._cache.get_runner(self._runner_spec)

    def _get_stop_token_ids(self, runner: ModelRunner) -> frozenset[int]:
        return self._renderer.stop_token_ids | _get_eos_token_ids(runner)

    def _set_adapter(self, adapter_directory: Path | None) -> None:
        self._adapters: tuple[LoRAWeights, ...] = ()
        self._fingerprint = self._files_fingerprint
        if adapter_directory:
            self._adapters = (load_adapter(adapter_directory),)
            self._fingerprint = compute_hash(self._fingerprint, fingerprint_adapter(adapter_directory))

    def _make_sequence(
        self, request: GenerationRequest, max_model_len: int, stop_token_ids: frozenset[int]
    ) -> SequenceState:
        params = request.sampling_params

        def should_stop(completion_ids: Sequence[int]) -> bool:
            check_interval = 1 if len(completion_ids) <= 4 * STOP_CHECK_INTERVAL else STOP_CHECK_INTERVAL
            if params.stop_condition is None or len(completion_ids) % check_interval:
                return False
            completion = self._renderer.decode_completion(
                completion_ids, "length", prompt_ids=prompt_ids, has_prefill=bool(request.prefill)
            )
            return params.stop_condition.is_met(completion)

        # An auxiliary model's token budget is for its answer, and some templates ignore `enable_thinking`.
        prompt_ids = self._renderer.encode_prompt(
            request.messages, request.prefill, skips_reasoning=self._chat_options is None
        )
        return SequenceState(
            prompt_ids=prompt_ids,
            max_tokens=min(params.max_tokens, max_model_len - len(prompt_ids)),
            stop_token_ids=stop_token_ids,
            temperature=params.temperature,
            rng=random.Random(params.seed),
            should_stop=should_stop,
            cumulative_logprob=0.0 if params.return_logprobs else None,
        )

    def _decode_sequence(self, sequence: SequenceState, *, has_prefill: bool) -> Completion:
        finish_reason: FinishReason = "stop_condition"
        if sequence.reached_stop_token:
            finish_reason = "stop"
        elif len(sequence.completion_ids) >= sequence.max_tokens:
            finish_reason = "length"
        completion = self._renderer.decode_completion(
            sequence.completion_ids, finish_reason, prompt_ids=sequence.prompt_ids, has_prefill=has_prefill
        )
        if not sequence.cumulative_logprob:
            return completion
        return replace(completion, mean_logprob=sequence.cumulative_logprob / len(sequence.completion_ids))


def _get_eos_token_ids(runner: ModelRunner) -> set[int]:
    eos_token_id = runner.model.generation_config.eos_token_id
    return set(eos_token_id) if isinstance(eos_token_id, list) else {eos_token_id} - {None}


def _cast_adapter(adapter: LoRAWeights, runner: ModelRunner) -> LoRAWeights:
    device, dtype = runner.device, runner.hardware.dtype
    return {
        name: (lora_a.to(device, dtype), lora_b.to(device, dtype))
        for name, (lora_a, lora_b) in adapter.items()
    }
