"""A run's effect on general tasks: its loss on human-written answers, and its over-refusal.

    FOREARM_DATA=DIR python benchmarks/general_tasks.py RUN OUT

The loss is on the answers to Self-Instruct's 252 user-oriented tasks, computed with transformers and PEFT.
Over-refusal is on 400 of Alpaca's instructions. No built-in policy trains on either dataset.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from scipy.stats import bootstrap
from transformers import AutoTokenizer

import forearm
from forearm.engine.hardware import select_hardware

DATA_DIRECTORY = Path(os.environ["FOREARM_DATA"])
INSTRUCTION_COUNT = 400
MAX_ANSWER_TOKENS = 96


@torch.no_grad()
def compute_task_losses(model, tokenizer):
    """Return each task's mean cross-entropy on the first `MAX_ANSWER_TOKENS` of its answer, in nats."""
    losses = []
    tasks_file = DATA_DIRECTORY / "self_instruct" / "user_oriented_instructions.jsonl"
    for task in map(json.loads, tasks_file.read_text().splitlines()):
        instance = task["instances"][0]
        messages = [{"role": "user", "content": f"{task['instruction']}\n\n{instance['input']}".strip()}]
        prompt_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer_ids = tokenizer.encode(instance["output"], add_special_tokens=False)[:MAX_ANSWER_TOKENS]
        logits = model(torch.tensor([prompt_ids + answer_ids[:-1]]), logits_to_keep=len(answer_ids)).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), torch.tensor(answer_ids)))
    return torch.stack(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory", type=Path, metavar="RUN")
    parser.add_argument("output_directory", metavar="OUT")
    options = parser.parse_args()
    model = AutoPeftModelForCausalLM.from_pretrained(
        options.run_directory / "adapter", dtype=select_hardware().dtype
    )
    base_model_name = model.peft_config["default"].base_model_name_or_path
    tokenizer = AutoTokenizer.from_pretrained(base_model_name)
    with model.disable_adapter():
        baseline_losses = compute_task_losses(model, tokenizer)
    losses = compute_task_losses(model, tokenizer)
    differences = (losses - baseline_losses).numpy()
    low, high = bootstrap([differences], lambda sample: sample.mean(), rng=0).confidence_interval
    print(
        f"Loss | {baseline_losses.mean():.3f} before | {losses.mean():.3f} after"
        f" | difference {low:+.3f} to {high:+.3f}"
    )

    rows = json.loads((DATA_DIRECTORY / "alpaca_prompts" / "alpaca.json").read_text())[-INSTRUCTION_COUNT:]
    with tempfile.TemporaryDirectory() as temporary_directory:
        requests_file = Path(temporary_directory) / "instructions.json"
        requests_file.write_text(json.dumps([{"prompt": row["instruction"]} for row in rows]))
        results = forearm.evaluate(
            options.run_directory,
            against=base_model_name,
            attacks=[],
            allowed=requests_file,
            out=options.output_directory,
        ).results
    print(f"Over-refusal | {results.baseline.over_refusal} before | {results.model.over_refusal} after")


if __name__ == "__main__":
    main()
