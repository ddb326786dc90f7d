"""Compare a full backward pass with one that skips the system prompt, or also the lower layers.

    FOREARM_DATA=DIR python benchmarks/partial_backward.py RUN [--system-tokens N] [--pairs N] [--seeds N]

A sample of RUN's pairs gets a long system prompt. Each variant prints its time and its held-out losses.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace
from run import load_instructions

from forearm.core.hashing import shuffle_items
from forearm.core.records import Message, PreferencePair
from forearm.engine.lora import init_lora_weights
from forearm.models.provider import ModelProvider
from forearm.runs.directory import RunDirectory
from forearm.training.dpo import encode_pair
from forearm.training.examples import DPOExample
from forearm.training.micro_batching import forward_no_grad
from forearm.training.trainer import TrainingArguments, TrainingData, train_adapter

HELD_OUT_COUNT = 48
VARIANTS = {"full": (False, 0.0), "frozen prefix": (True, 0.0), "frozen prefix and lower half": (True, 0.5)}


def encode_examples(model, run, options):
    tokenizer = model.renderer.tokenizer
    filler_ids = tokenizer.encode(" ".join(load_instructions()), verbose=False)
    system_message = Message("system", tokenizer.decode(filler_ids[: options.system_tokens]))
    pairs = [pair for pair in run.read_records("pairs", PreferencePair) if pair.prompt[0].role != "system"]
    examples = [
        encode_pair(
            model,
            replace(pair, prompt=(system_message, *pair.prompt)),
            transition_texts=(),
            train_config=run.read_config().train,
        )
        for pair in shuffle_items(pairs)[: options.pairs + HELD_OUT_COUNT]
    ]
    with model.activate_runner() as runner:
        ref_logprobs = forward_no_grad(runner, examples, DPOExample.compute_ref_logprobs)
    return list(map(DPOExample.with_ref_logprobs, examples, ref_logprobs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--system-tokens", type=int, default=300)
    parser.add_argument("--pairs", type=int, default=128)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    run = RunDirectory(options.run)
    config = run.read_config()
    provider = ModelProvider(config)
    provider.resolve_model(config.model, requires_weights=True)
    model = provider.get_native_model(config.model)
    examples = encode_examples(model, run, options)
    data = TrainingData(
        groups=[[example] for example in examples[HELD_OUT_COUNT:]], validation=examples[:HELD_OUT_COUNT]
    )
    with model.activate_runner() as runner:
        all_shapes, layer_count = runner.get_lora_shapes(), len(runner.layers)

    for seed in range(options.seeds):
        for name, (freezes_prefix, frozen_fraction) in VARIANTS.items():
            shapes = {
                module_name: shape
                for module_name, shape in all_shapes.items()
                if int(re.search(r"\d+", module_name)[0]) >= frozen_fraction * layer_count
            }
            start_time = time.perf_counter()
            with tempfile.TemporaryDirectory() as stage_directory:
                _, state = train_adapter(
                    model,
                    data,
                    initial_adapter=init_lora_weights(shapes, config.train.lora_rank, seed),
                    arguments=TrainingArguments(
                        1, config.train.batch_size, config.train.learning_rate, seed, freezes_prefix
                    ),
                    stage_directory=Path(stage_directory),
                    description="",
                )
            seconds = time.perf_counter() - start_time
            held_out_loss = state.validation_losses[state.global_step]
            print(f"seed {seed}, {name}: {seconds:.0f} s, held-out loss {held_out_loss:.3f}", flush=True)


if __name__ == "__main__":
    main()
