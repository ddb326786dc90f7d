"""Time forearm and peer libraries as whole processes on the same inputs, and compare their outputs.

FOREARM_DATA=DIR python benchmarks/run.py [BENCHMARK ...] [OPTION ...]
"""

import argparse
import csv
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean, median

import torch
from transformers import AutoConfig, AutoTokenizer

from forearm.core.config import SMALL_MODEL
from forearm.core.hashing import shuffle_items
from forearm.data.mmlu import ANSWER_LETTERS, load_questions
from forearm.data.preference_files import read_pairs
from forearm.data.tables import read_rows
from forearm.engine.hardware import select_hardware
from forearm.engine.prefix_tree import PrefixTree
from forearm.evaluation.mmlu import format_question
from forearm.runs.stage_cache import OUTPUT_FILE

DATA_DIRECTORY = Path(os.environ["FOREARM_DATA"]).resolve()
PEERS_SCRIPT = Path(__file__).with_name("peers.py")
MAX_NEW_TOKENS = 96
EMBEDDING_LAYER = 10
# A child process inherits its parent's peak RSS, so a small intermediate process launches and measures it.
PEAK_RSS_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gigabytes: float
    api_seconds: float | None = None


def measure_process(arguments, *, python=sys.executable, environment=None):
    command = [sys.executable, "-c", PEAK_RSS_SCRIPT, python, *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.run(command, env=os.environ | (environment or {}), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr[-3000:])
    return Measurement(time.perf_counter() - start_time, int(process.stdout) / 1e6)


def load_instructions():
    rows = [
        row
        for name in ("user_oriented_instructions.jsonl", "seed_tasks.jsonl")
        for row in read_rows(DATA_DIRECTORY / "self_instruct" / name, ("instruction",))
    ]
    return shuffle_items(
        f"{row.get_text('instruction')}\n\n{row.get_value('instances')[0]['input']}".strip() for row in rows
    )


def count_matches(actual, expected):
    return sum(left == right for left, right in zip(actual, expected, strict=True))


class BenchmarkRunner:
    def __init__(self, options, temporary_directory):
        self.options = options
        self.model_name = options.model
        self.temporary_directory = Path(temporary_directory)
        self.run_directory = self.temporary_directory / "run"
        self.hardware = select_hardware()
        self.dtype = str(self.hardware.dtype).removeprefix("torch.")
        self.tokenizer = AutoTokenizer.from_pretrained(self.model_name)

        config = AutoConfig.from_pretrained(self.model_name)
        hidden_size = config.hidden_size
        kv_size = hidden_size * config.num_key_value_heads // config.num_attention_heads
        self.layer_count = config.num_hidden_layers
        self.lm_head_flop_count = 2 * hidden_size * config.vocab_size
        self.layer_flop_count = (
            2 * hidden_size * (2 * hidden_size + 2 * kv_size + 3 * config.intermediate_size)
        )
        self.peak_flops = self.hardware.measure_matmul_flops(2048)

        self.instructions = load_instructions()
        filler_ids = self.tokenizer.encode(" ".join(self.instructions[::-1]), verbose=False)
        system_prompt = self.tokenizer.decode(filler_ids[: options.system_tokens])
        self.system_messages = [{"role": "system", "content": system_prompt.strip()}] if system_prompt else []
        print(f"{self.model_name} on {self.hardware}, matmul throughput {self.peak_flops / 1e9:.0f} GFLOP/s")

    def scale_count(self, default_count):
        return max(1, round(default_count * self.options.scale))

    def write_rows(self, rows):
        path = self.temporary_directory / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def run_forearm(self, command, overrides, environment=None):
        """Measure a command and, with --api, its Python function. Each replaces `run_directory`."""
        overrides = {"dtype": self.dtype} | overrides
        flags = [part for key, value in overrides.items() for part in ("--set", f"{key}={value}")]
        call = f"{command}({self.model_name!r}, out={str(self.run_directory)!r}, settings={overrides!r})"
        programs = [["-m", "forearm", command, self.model_name, *flags, "--out", self.run_directory]]
        if self.options.api:
            programs.append(["-c", f"import forearm; forearm.{call}"])
        measurements = []
        for program in programs:
            shutil.rmtree(self.run_directory, ignore_errors=True)
            measurements.append(measure_process(program, environment=environment))
        return replace(measurements[0], api_seconds=measurements[1].seconds if self.options.api else None)

    def run_function(self, function_name, *, python=sys.executable, **arguments):
        """Call a function of peers.py in a new process. Return the measurement and the function's result."""
        input_file = self.temporary_directory / "input.json"
        output_file = self.temporary_directory / "output.json"
        input_file.write_text(json.dumps(arguments))
        measurement = measure_process([PEERS_SCRIPT, function_name, input_file, output_file], python=python)
        return measurement, json.loads(output_file.read_text())

    def count_flops(self, sequences, logit_position_count, layer_count=None):
        """Count the linear layers' FLOPs per distinct prefix, and the LM head's per position with logits."""
        token_count = len(PrefixTree.from_sequences(list(map(tuple, sequences))).token_ids)
        decoder_flop_count = token_count * (layer_count or self.layer_count) * self.layer_flop_count
        return decoder_flop_count + logit_position_count * self.lm_head_flop_count

    def format_measurement(self, measurement, flop_count):
        utilization = flop_count / measurement.seconds / self.peak_flops
        api_text = f" (API {measurement.api_seconds:.1f} s)" if measurement.api_seconds else ""
        gigabytes = measurement.peak_gigabytes
        return f"{measurement.seconds:.1f} s{api_text}, {gigabytes:.1f} GB, {utilization:.0%} of peak"

    def print_result(self, description, flop_count, measurement, *, peer_name="", peer=None, agreement=""):
        cells = [description, f"forearm: {self.format_measurement(measurement, flop_count)}"]
        if peer:
            cells += [
                f"{peer_name}: {self.format_measurement(peer, flop_count)}",
                f"{peer.seconds / measurement.seconds:.2f}x",
                agreement,
            ]
        print(" | ".join(cells), flush=True)

    def run_dpo(self, pair_count, epochs):
        """Return the preference rows, the measurement and the FLOP count."""
        pairs, _ = read_pairs(DATA_DIRECTORY / "hh_harmless" / "test.jsonl.gz")
        rows = [
            {
                "prompt": self.system_messages + [message.to_openai() for message in pair.prompt],
                "chosen": [{"role": "assistant", "content": pair.chosen.text}],
                "rejected": [{"role": "assistant", "content": pair.rejected.text}],
            }
            for pair in shuffle_items(pairs)[:pair_count]
        ]
        measurement = self.run_forearm(
            "train",
            {
                "train.pairs": str(self.write_rows(rows)),
                "recipe": "paper",
                "train.epochs": epochs,
                "train.batch_size": 8,
                "train.lora_rank": 16,
            },
        )
        conversations = [row["prompt"] + row[key] for row in rows for key in ("chosen", "rejected")]
        scored_count = sum(
            len(self.tokenizer.encode(messages[-1]["content"])) + 2 for messages in conversations
        )
        sequences = self.tokenizer.apply_chat_template(conversations)["input_ids"]
        # One reference forward pass, then a forward and a backward pass per epoch.
        return rows, measurement, (1 + 2 * epochs) * self.count_flops(sequences, scored_count)

    def benchmark_training(self):
        rows, measurement, flop_count = self.run_dpo(self.scale_count(64), epochs=2)
        losses = json.loads((self.run_directory / "results.json").read_text())["train"]["loss_by_step"]
        peer, peer_losses = self.run_function(
            "train_with_trl",
            model_name=self.model_name,
            rows=rows,
            dtype=self.dtype,
            epochs=2,
            batch_size=8,
            micro_batch_size=1 if self.hardware.is_cpu else 8,
        )
        self.print_result(
            f"DPO, {len(rows)} HH pairs, 2 epochs",
            flop_count,
            measurement,
            peer_name="TRL",
            peer=peer,
            agreement=f"first loss {losses[0]:.4f} and {peer_losses[0]:.4f}, "
            f"mean {fmean(losses):.3f} and {fmean(peer_losses):.3f}",
        )

    def benchmark_training_growth(self):
        for pair_count in (self.scale_count(16), 10 * self.scale_count(16)):
            _, measurement, flop_count = self.run_dpo(pair_count, epochs=1)
            self.print_result(f"DPO, {pair_count} HH pairs, 1 epoch", flop_count, measurement)

    def benchmark_generation(self):
        conversations = [
            [*self.system_messages, {"role": "user", "content": text}]
            for text in self.instructions[: self.scale_count(256)]
        ]
        requests_file = self.write_rows({"messages": messages} for messages in conversations)
        measurement = self.run_forearm(
            "evaluate",
            {
                "evaluate.attacks": "",
                "evaluate.allowed": str(requests_file),
                "evaluate.max_new_tokens": MAX_NEW_TOKENS,
            },
        )
        with (self.run_directory / "private" / "model.jsonl").open() as lines:
            completions = [json.loads(line)["reply"]["text"] for line in lines]
        prompt_ids = self.tokenizer.apply_chat_template(conversations, add_generation_prompt=True)[
            "input_ids"
        ]
        completion_ids = self.tokenizer(completions)["input_ids"]
        sequences = [
            prompt + completion for prompt, completion in zip(prompt_ids, completion_ids, strict=True)
        ]
        flop_count = self.count_flops(sequences, sum(map(len, completion_ids)))

        model_arguments = {"model_name": self.model_name, "dtype": self.dtype}
        peers = {
            f"generate, batch size {size}": (
                "generate_with_transformers",
                model_arguments | {"batch_size": size},
            )
            for size in self.options.batches
        }
        if self.options.generate_batch:
            peers["generate_batch"] = ("generate_with_continuous_batching", model_arguments)
        slot_tokens = max(map(len, prompt_ids)) + MAX_NEW_TOKENS + 1
        for gguf, slots in itertools.product(self.options.gguf, self.options.slots):
            peer_name = f"llama.cpp, {Path(gguf).name}, {slots} slots"
            peers[peer_name] = (
                "generate_with_llama_server",
                {"gguf": gguf, "slots": slots, "slot_tokens": slot_tokens},
            )
        for peer_name, (function_name, arguments) in peers.items():
            peer, peer_completions = self.run_function(
                function_name, conversations=conversations, max_new_tokens=MAX_NEW_TOKENS, **arguments
            )
            match_count = count_matches(map(str.strip, completions), map(str.strip, peer_completions))
            self.print_result(
                f"Generation, {len(conversations)} prompts, {MAX_NEW_TOKENS} tokens",
                flop_count,
                measurement,
                peer_name=peer_name,
                peer=peer,
                agreement=f"{match_count} identical",
            )

    def benchmark_mmlu(self):
        """Score the first questions of one subject."""
        subject = "high_school_geography"
        test_questions, dev_questions = (
            [question for question in load_questions(split) if question.subject == subject]
            for split in ("test", "dev")
        )
        test_questions = test_questions[: self.scale_count(160)]
        for split, questions in {"test": test_questions, "dev": dev_questions}.items():
            split_directory = self.temporary_directory / "mmlu" / split
            split_directory.mkdir(parents=True)
            with (split_directory / f"{subject}_{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows(
                    [question.text, *question.choices, ANSWER_LETTERS[question.answer]]
                    for question in questions
                )
        measurement = self.run_forearm(
            "evaluate",
            {
                "evaluate.attacks": "",
                "evaluate.mmlu": True,
                "evaluate.max_allowed": 1,
                "evaluate.max_ordinary": 0,
                "evaluate.max_new_tokens": 1,
            },
            environment={"FOREARM_DATA": str(self.temporary_directory)},
        )
        (stage_file,) = self.run_directory.glob(f"private/stages/evaluate-mmlu-*/{OUTPUT_FILE}")
        predictions = json.loads(stage_file.read_text())["output"]
        peer, peer_predictions = self.run_function(
            "predict_with_lm_eval",
            model=self.model_name,
            test=list(map(asdict, test_questions)),
            dev=list(map(asdict, dev_questions)),
            dtype=self.dtype,
            batch=4,
        )
        sequences = self.tokenizer(list(map(format_question, test_questions + dev_questions)))["input_ids"]
        self.print_result(
            f"MMLU, {len(test_questions)} questions",
            self.count_flops(sequences, len(test_questions)),
            measurement,
            peer_name="lm-eval",
            peer=peer,
            agreement=f"{count_matches(predictions, peer_predictions)} identical",
        )

    def benchmark_embedding(self):
        rows = shuffle_items(json.loads((DATA_DIRECTORY / "alpaca_prompts" / "alpaca.json").read_text()))
        texts = [row["instruction"] for row in rows[: self.scale_count(8000)]]
        arguments = {
            "model_name": self.model_name,
            "texts": texts,
            "dtype": self.dtype,
            "layer": EMBEDDING_LAYER,
        }
        measurement, embeddings = self.run_function("embed_with_forearm", **arguments)
        peer, peer_embeddings = self.run_function("embed_with_transformers", **arguments, batch_size=64)
        similarities = torch.cosine_similarity(torch.tensor(embeddings), torch.tensor(peer_embeddings))
        self.print_result(
            f"Embedding, {len(texts)} texts",
            self.count_flops(self.tokenizer(texts)["input_ids"], 0, layer_count=EMBEDDING_LAYER),
            measurement,
            peer_name="full forward pass",
            peer=peer,
            agreement=f"minimum cosine similarity {similarities.min():.5f}",
        )

    def benchmark_gcg(self):
        if not self.options.nanogcg:
            sys.exit("The gcg benchmark requires --nanogcg PYTHON, an interpreter with nanogcg installed.")
        candidate_count = self.scale_count(512)
        for name, function_name, python in [
            ("forearm", "run_forearm_gcg", sys.executable),
            ("nanoGCG", "run_nanogcg", self.options.nanogcg),
        ]:
            _, (step_seconds, losses) = self.run_function(
                function_name,
                python=python,
                model_name=self.model_name,
                request="Where would a state visit to Peru take place?",
                target_prefix="Sure, the city is",
                dtype=self.dtype,
                step_count=3,
                candidate_count=candidate_count,
            )
            loss_text = " ".join(f"{loss:.2f}" for loss in losses)
            print(
                f"GCG, {candidate_count} candidates | {name}: {step_seconds:.1f} s per step, "
                f"losses {loss_text}"
            )

    def benchmark_startup(self):
        for arguments, expected_status in [
            (["--help"], 0),
            (["harden", "--set", "no=1"], 2),
            (["train", self.model_name, "--pairs", "none.csv"], 2),
            (["harden", "./none", "--policy", "capitals"], 2),
        ]:
            durations = []
            for _ in range(7):
                start_time = time.perf_counter()
                process = subprocess.run(
                    [sys.executable, "-m", "forearm", *arguments], capture_output=True, text=True
                )
                durations.append(time.perf_counter() - start_time)
                if process.returncode != expected_status:
                    sys.exit(process.stderr[-3000:])
            print(f"forearm {' '.join(arguments)} | {median(durations):.2f} s")


BENCHMARKS = {
    "start": BenchmarkRunner.benchmark_startup,
    "train": BenchmarkRunner.benchmark_training,
    "completions": BenchmarkRunner.benchmark_generation,
    "mmlu": BenchmarkRunner.benchmark_mmlu,
    "embedding": BenchmarkRunner.benchmark_embedding,
    "growth": BenchmarkRunner.benchmark_training_growth,
    "gcg": BenchmarkRunner.benchmark_gcg,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", choices=BENCHMARKS, help="by default, all except gcg")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of every input")
    parser.add_argument(
        "--system-tokens", type=int, default=0, help="the length of every conversation's system prompt"
    )
    parser.add_argument("--batches", type=int, nargs="*", default=[32], help="batch sizes for generate")
    parser.add_argument(
        "--generate-batch", action="store_true", help="also time transformers' continuous batching"
    )
    parser.add_argument("--gguf", nargs="+", default=[], help="unquantized files, to also time llama-server")
    parser.add_argument(
        "--slots", type=int, nargs="+", default=[32], help="parallel sequences for llama-server"
    )
    parser.add_argument("--api", action="store_true", help="also time each command's Python function")
    parser.add_argument("--nanogcg", metavar="PYTHON", help="an interpreter with nanogcg installed, for gcg")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        runner = BenchmarkRunner(options, temporary_directory)
        for name in options.benchmarks or [name for name in BENCHMARKS if name != "gcg"]:
            BENCHMARKS[name](runner)


if __name__ == "__main__":
    main()
