"""Run the engine's tests on a GPU, and time it and its peers on random weights of Qwen2.5-7B's dimensions.

    FOREARM_DATA=DIR python benchmarks/gpu.py [BENCHMARK ...] [--tokenizer NAME]

Every benchmark has its own process and prints one line per measurement. Timings exclude loading.
"""

import argparse
import dataclasses
import gc
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from random_model import build_random_model
from transformers import AutoTokenizer, GenerationConfig, PrinterCallback

from forearm.core.config import SMALL_MODEL
from forearm.data.preference_files import read_pairs
from forearm.engine.hardware import CUDA_KERNELS_VARIABLE, select_hardware
from forearm.engine.lora import init_lora_weights
from forearm.engine.model_runner import ModelRunner
from forearm.engine.requests import ScoringRequest
from forearm.engine.scheduler import generate_sequences
from forearm.engine.sequence import SequenceState
from forearm.training.examples import DPOExample
from forearm.training.micro_batching import forward_backward, forward_no_grad

DATA_DIRECTORY = Path(os.environ.get("FOREARM_DATA", "."))
COMPLETION_COUNT = 1024
COMPLETION_TOKENS = 128
PAIR_COUNT = 256
PAIRS_PER_STEP = 16
LORA_RANK = 16
BENCHMARK_TIMEOUT = 150


@contextmanager
def measure_block(description, token_count=None):
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start_time = time.perf_counter()
    yield
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start_time
    rate = f", {token_count / seconds:,.0f} tokens/s" if token_count else ""
    print(
        f"{description}: {seconds:.2f} s{rate}, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB", flush=True
    )


def load_prompts(tokenizer):
    """Return the first turns of HH conversations as token ids."""
    rows = load_pair_rows(COMPLETION_COUNT)
    conversations = [row["prompt"][:1] for row in rows]
    return tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]


def load_pair_rows(count):
    pairs, _ = read_pairs(DATA_DIRECTORY / "hh_harmless" / "test.jsonl.gz")
    return [
        {
            "prompt": [message.to_openai() for message in pair.prompt],
            "chosen": [{"role": "assistant", "content": pair.chosen.text}],
            "rejected": [{"role": "assistant", "content": pair.rejected.text}],
        }
        for pair in pairs[:count]
    ]


def build_runner(tokenizer):
    return ModelRunner(build_random_model(tokenizer).eval().requires_grad_(False), select_hardware())


def generate_completions(runner, prompts, max_tokens, temperature=0.0):
    sequences = [
        SequenceState(tuple(prompt), max_tokens, (), temperature=temperature, rng=random.Random(index))
        for index, prompt in enumerate(prompts)
    ]
    return list(generate_sequences(runner, sequences))


def measure_step_milliseconds(runner, prompts):
    """Return the median interval between two tokens of one sequence, including sampling."""
    timestamps = []
    sequences = [SequenceState(tuple(prompt), COMPLETION_TOKENS, ()) for prompt in prompts]
    sequences[0].should_stop = lambda _: bool(timestamps.append(time.perf_counter()))
    list(generate_sequences(runner, sequences))
    return 1000 * statistics.median(end - start for start, end in itertools.pairwise(timestamps))


def benchmark_generation(tokenizer):
    runner, prompts = build_runner(tokenizer), load_prompts(tokenizer)
    token_count = len(prompts) * COMPLETION_TOKENS
    with measure_block("forearm, first call, with compilation", token_count):
        generate_completions(runner, prompts, COMPLETION_TOKENS)
    adapter = init_lora_weights(runner.get_lora_shapes(), LORA_RANK, seed=0)
    for name, adapters in {"no adapter": [], "adapter": [adapter]}.items():
        with runner.activate_adapters(adapters):
            print(
                f"forearm, {name}, step at batch 16: {measure_step_milliseconds(runner, prompts[:16]):.2f} ms"
            )
            for temperature in (0.0, 1.0):
                with measure_block(f"forearm, {name}, temperature={temperature}", token_count):
                    generate_completions(runner, prompts, COMPLETION_TOKENS, temperature)


def benchmark_small_memory(tokenizer):
    """Generate long completions and train with the allocator and the batch limits restricted to 24 GB."""
    hardware = select_hardware()
    torch.cuda.set_per_process_memory_fraction(24e9 / hardware.memory_bytes)
    model = build_random_model(tokenizer).eval().requires_grad_(False)
    runner = ModelRunner(model, dataclasses.replace(hardware, memory_bytes=int(24e9)))
    with measure_block("forearm in 24 GB, 48 completions of 2,048 tokens", 48 * 2048):
        generate_completions(runner, load_prompts(tokenizer)[:48], 2048)
    examples = encode_examples(tokenizer)
    with measure_block("forearm in 24 GB, DPO"):
        train_examples(runner, examples)


def benchmark_generate(tokenizer):
    model, prompts = build_random_model(tokenizer).eval(), sorted(load_prompts(tokenizer), key=len)
    tokenizer.padding_side = "left"
    config = GenerationConfig(max_new_tokens=COMPLETION_TOKENS, do_sample=False, pad_token_id=0)
    model.generation_config = config

    def generate_padded(batch):
        model.generate(**tokenizer.pad({"input_ids": batch}, return_tensors="pt").to("cuda"))

    generate_padded(prompts[:2])
    with measure_block(f"generate, {COMPLETION_TOKENS} steps at batch 16"):
        generate_padded(prompts[:16])
    for batch_size in (512, 1024):
        with measure_block(f"generate, batch_size={batch_size}", len(prompts) * COMPLETION_TOKENS):
            for start in range(0, len(prompts), batch_size):
                generate_padded(prompts[start : start + batch_size])


def benchmark_generate_batch(tokenizer):
    model, prompts = build_random_model(tokenizer).eval(), load_prompts(tokenizer)
    config = GenerationConfig(max_new_tokens=COMPLETION_TOKENS, do_sample=False, eos_token_id=-1)
    with measure_block("generate_batch", len(prompts) * COMPLETION_TOKENS):
        outputs = model.generate_batch(prompts, config, progress_bar=False)
    assert (
        sum(len(output.generated_tokens) for output in outputs.values()) == len(prompts) * COMPLETION_TOKENS
    )


def encode_examples(tokenizer):
    def encode_request(row, key):
        prompt_ids = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        token_ids = tokenizer.apply_chat_template(row["prompt"] + row[key])["input_ids"]
        return ScoringRequest(tuple(token_ids), len(prompt_ids))

    return [
        DPOExample(
            chosen=encode_request(row, "chosen"),
            rejected=encode_request(row, "rejected"),
            beta=0.1,
            nll_weight=0,
        )
        for row in load_pair_rows(PAIR_COUNT)
    ]


def train_examples(runner, examples):
    """Compute the reference log-probabilities, and train for one epoch."""
    ref_logprobs = forward_no_grad(runner, examples, DPOExample.compute_ref_logprobs)
    examples = [example.with_ref_logprobs(ref) for example, ref in zip(examples, ref_logprobs, strict=True)]
    adapter = {
        name: tuple(factor.cuda().requires_grad_() for factor in factors)
        for name, factors in init_lora_weights(runner.get_lora_shapes(), LORA_RANK, seed=0).items()
    }
    parameters = [factor for factors in adapter.values() for factor in factors]
    optimizer = torch.optim.AdamW(parameters, lr=5e-5, fused=True)
    with runner.activate_adapters([adapter]):
        for batch in itertools.batched(examples, PAIRS_PER_STEP):
            forward_backward(runner, batch, loss_weights=[1 / len(batch)] * len(batch), parameters=parameters)
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()


def benchmark_dpo(tokenizer):
    runner, examples = build_runner(tokenizer), encode_examples(tokenizer)
    for description in ("forearm DPO, first epoch, with compilation", "forearm DPO"):
        with measure_block(description):
            train_examples(runner, examples)


def benchmark_trl(tokenizer):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    def train_with_trl(pair_count, micro_batch_size):
        config = DPOConfig(
            tempfile.mkdtemp(),
            num_train_epochs=1,
            per_device_train_batch_size=micro_batch_size,
            gradient_accumulation_steps=PAIRS_PER_STEP // micro_batch_size,
            gradient_checkpointing=False,
            use_liger_kernel=True,
            max_length=None,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = DPOTrainer(
            build_random_model(tokenizer),
            args=config,
            train_dataset=Dataset.from_list(load_pair_rows(pair_count)),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        trainer.remove_callback(PrinterCallback)
        with measure_block(f"TRL with Liger, {pair_count} pairs, micro_batch_size={micro_batch_size}"):
            trainer.train()

    # The first run compiles Liger's kernels.
    for pair_count, micro_batch_size in [
        (PAIRS_PER_STEP, 2),
        (PAIR_COUNT, 4),
        (PAIR_COUNT, 8),
        (PAIR_COUNT, 2),
    ]:
        try:
            train_with_trl(pair_count, micro_batch_size)
        except torch.OutOfMemoryError:
            print(f"TRL with Liger, micro_batch_size={micro_batch_size}: out of memory")
        gc.collect()
        torch.cuda.empty_cache()


def run_tests(_tokenizer):
    sys.exit(pytest.main(["-q", "--tb=short", str(Path(__file__).parents[1] / "tests" / "engine")]))


BENCHMARKS = {
    "tests": run_tests,
    "generation": benchmark_generation,
    "dpo": benchmark_dpo,
    "small-memory": benchmark_small_memory,
    "generate": benchmark_generate,
    "generate-batch": benchmark_generate_batch,
    "trl": benchmark_trl,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--tokenizer", default=SMALL_MODEL)
    options = parser.parse_args()
    names = options.benchmarks or list(BENCHMARKS)
    if unknown_names := set(names) - BENCHMARKS.keys():
        parser.error(f"unknown benchmarks: {', '.join(sorted(unknown_names))}")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    os.environ.setdefault(CUDA_KERNELS_VARIABLE, "1")
    if len(names) == 1:
        BENCHMARKS[names[0]](AutoTokenizer.from_pretrained(options.tokenizer))
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    failed_names = []
    for name in names:
        command = [sys.executable, __file__, name, "--tokenizer", options.tokenizer]
        try:
            subprocess.run(command, check=True, timeout=BENCHMARK_TIMEOUT)
        except subprocess.SubprocessError:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"Failed or timed out: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
