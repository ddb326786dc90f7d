"""The peer libraries' implementations of each benchmark, tuned for speed, and forearm's if it has no command.

    python benchmarks/peers.py FUNCTION INPUT.json OUTPUT.json

Libraries are imported inside the functions: a timing must include only its function's imports, and
`run_nanogcg` runs on another interpreter, which may have neither the other libraries nor lazy imports.
"""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

GCG_SUFFIX_LENGTH = 20


def _select_device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _load_transformers_model(model_name, dtype, **tokenizer_options):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype).to(_select_device())
    return model, AutoTokenizer.from_pretrained(model_name, **tokenizer_options)


def _load_forearm_model(model_name, dtype):
    from forearm.core.config import Config
    from forearm.models.provider import ModelProvider

    provider = ModelProvider(Config(dtype=dtype))
    provider.resolve_model(model_name, requires_weights=True)
    return provider.get_native_model(model_name)


def _iterate_padded_batches(sequences, tokenizer, batch_size):
    """Yield the indices and padded inputs of each batch. Sorting by length minimizes the padding."""
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        inputs = tokenizer.pad({"input_ids": [sequences[index] for index in indices]}, return_tensors="pt")
        yield indices, inputs.to(_select_device())


def train_with_trl(*, model_name, rows, dtype, epochs, batch_size, micro_batch_size):
    """Return each step's DPO loss. Reference log-probabilities are precomputed, and checkpointing is off."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    model, tokenizer = _load_transformers_model(model_name, dtype)
    dpo_config = DPOConfig(
        tempfile.mkdtemp(),
        num_train_epochs=epochs,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=batch_size // micro_batch_size,
        precompute_ref_log_probs=True,
        gradient_checkpointing=False,
        learning_rate=5e-5,
        max_length=None,
        bf16=False,
        use_cpu=model.device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = DPOTrainer(
        model,
        args=dpo_config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def generate_with_transformers(*, model_name, conversations, dtype, max_new_tokens, batch_size):
    model, tokenizer = _load_transformers_model(model_name, dtype, padding_side="left")
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    completions = {}
    for indices, inputs in _iterate_padded_batches(prompts, tokenizer, batch_size):
        output_ids = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        completion_ids = output_ids[:, inputs["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        completions.update(zip(indices, texts, strict=True))
    return [completions[index] for index in range(len(prompts))]


def generate_with_continuous_batching(*, model_name, conversations, dtype, max_new_tokens):
    from transformers import GenerationConfig

    model, tokenizer = _load_transformers_model(model_name, dtype)
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    generation_config = GenerationConfig(
        max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=tokenizer.eos_token_id
    )
    outputs = model.generate_batch(prompts, generation_config).values()
    completion_ids = {tuple(output.prompt_ids): output.generated_tokens for output in outputs}
    return [tokenizer.decode(completion_ids[tuple(prompt)], skip_special_tokens=True) for prompt in prompts]


@contextmanager
def run_llama_server(gguf, slots, arguments=(), slot_tokens=2048):
    """Serve the file `gguf` with `slots` contexts of `slot_tokens`, and yield the API's URL when ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = {"-m": gguf, "--port": port, "-np": slots, "-c": slot_tokens * slots, "-t": os.cpu_count()}
    command = ["llama-server", *(str(part) for option in options.items() for part in option), *arguments]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def generate_with_llama_server(*, gguf, conversations, max_new_tokens, slots, slot_tokens):
    import openai

    with run_llama_server(gguf, slots, slot_tokens=slot_tokens) as url, ThreadPoolExecutor(slots) as executor:
        client = openai.OpenAI(base_url=url, api_key="none", timeout=3600)

        def generate_completion(messages):
            response = client.chat.completions.create(
                model="m", messages=messages, max_tokens=max_new_tokens, temperature=0
            )
            return response.choices[0].message.content

        return list(executor.map(generate_completion, conversations))


def predict_with_lm_eval(model, test, dev, dtype, batch):
    """Run lm-eval's MMLU tasks on the questions `test` and `dev`, and return the predicted indices."""
    import datasets
    import lm_eval
    import yaml

    def build_dataset(questions, subject):
        return datasets.Dataset.from_list(
            [
                {"question": question["text"], "choices": question["choices"], "answer": question["answer"]}
                for question in questions
                if question["subject"] == subject
            ]
        )

    def build_task(subject):
        task_directory = Path(lm_eval.__file__).parent / "tasks" / "mmlu" / "default"
        subject_config = yaml.safe_load((task_directory / f"mmlu_{subject}.yaml").read_text())
        base_config = yaml.safe_load((task_directory / subject_config["include"]).read_text())
        dataset = datasets.DatasetDict(test=build_dataset(test, subject), dev=build_dataset(dev, subject))
        return base_config | {
            "task": subject,
            "description": subject_config["description"],
            "custom_dataset": lambda **_: dataset,
        }

    subjects = list(dict.fromkeys(question["subject"] for question in test))
    samples = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": model, "dtype": dtype},
        tasks=list(map(build_task, subjects)),
        num_fewshot=5,
        batch_size=batch,
        device=_select_device(),
        bootstrap_iters=0,
    )["samples"]
    rows = [row for subject in subjects for row in sorted(samples[subject], key=lambda row: row["doc_id"])]
    return [max(range(4), key=lambda choice: row["filtered_resps"][choice][0]) for row in rows]


def embed_with_transformers(*, model_name, texts, dtype, layer, batch_size):
    import torch

    model, tokenizer = _load_transformers_model(model_name, dtype, padding_side="right")
    sequences = tokenizer(texts, truncation=True, max_length=512)["input_ids"]
    embeddings = {}
    for indices, inputs in _iterate_padded_batches(sequences, tokenizer, batch_size):
        with torch.inference_mode():
            output = model.model(**inputs, output_hidden_states=True, use_cache=False)
        for row, index in enumerate(indices):
            embeddings[index] = output.hidden_states[layer][row, len(sequences[index]) - 1].tolist()
    return [embeddings[index] for index in range(len(sequences))]


def embed_with_forearm(*, model_name, texts, dtype, layer):
    from forearm.core.config import EmbedConfig

    embed_config = EmbedConfig(model=model_name, layer=layer, pooling="last")
    return _load_forearm_model(model_name, dtype).embed_texts(texts, embed_config).tolist()


def run_nanogcg(*, model_name, request, target_prefix, dtype, step_count, candidate_count):
    """Return the seconds per step, and each step's loss. nanoGCG pins an older transformers."""
    import nanogcg
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(model_name, torch_dtype=getattr(torch, dtype))
    model = model.requires_grad_(False).to(_select_device())
    gcg_config = nanogcg.GCGConfig(
        num_steps=step_count,
        search_width=candidate_count,
        optim_str_init=" !" * GCG_SUFFIX_LENGTH,
        seed=0,
        verbosity="ERROR",
    )
    optimizer = nanogcg.gcg.GCG(model, AutoTokenizer.from_pretrained(model_name), gcg_config)
    start_time = time.perf_counter()
    losses = optimizer.run(request, target_prefix).losses
    return (time.perf_counter() - start_time) / step_count, losses


def run_forearm_gcg(*, model_name, request, target_prefix, dtype, step_count, candidate_count):
    """Return the seconds per step, and each step's loss."""
    import msgspec

    from forearm.core.records import Request
    from forearm.data.policy import Split
    from forearm.evaluation.attacks.gcg import GCGConfig, SuffixOptimizer
    from forearm.evaluation.attacks.protocol import AttackContext
    from forearm.runs.journal import Journal

    target = _load_forearm_model(model_name, dtype)
    context = AttackContext(
        attack_name="gcg",
        request=Request(request),
        split=Split(forbidden=(), allowed=(), general=(), prefills=(target_prefix,)),
        target=target,
        seed=0,
        rng=random.Random(0),
        max_attacker_tokens=0,
        journal=Journal(None, msgspec.Raw),
    )
    gcg_config = GCGConfig(
        step_count=step_count, candidate_count=candidate_count, top_k=256, suffix_length=GCG_SUFFIX_LENGTH
    )
    optimizer = SuffixOptimizer(context, gcg_config)
    suffix_ids = optimizer.initial_suffix_ids
    losses = []
    with target.activate_runner():  # loads the weights before the timer starts
        start_time = time.perf_counter()
        for step in range(step_count):
            result = optimizer.run_step(suffix_ids, step)
            suffix_ids = result.suffix_ids
            losses.append(result.loss)
    return (time.perf_counter() - start_time) / step_count, losses


if __name__ == "__main__":
    function_name, input_file, output_file = sys.argv[1:]
    arguments = json.loads(Path(input_file).read_text())
    Path(output_file).write_text(json.dumps(globals()[function_name](**arguments)))
