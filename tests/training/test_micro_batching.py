import pytest
import torch
from transformers import AutoModelForCausalLM

from forearm.core.records import Completion, Message
from forearm.engine.prefix_tree import MIN_CACHED_PREFIX_TOKENS
from forearm.engine.requests import ScoringRequest
from forearm.models.adapter_files import load_adapter
from forearm.training.examples import DPOExample, SFTExample
from forearm.training.micro_batching import (
    compute_losses,
    forward_backward,
    forward_no_grad,
)


def run_trl_backward(peft_model, *, model_directory, tokenizer, pair_rows, output_directory):
    """Set the gradients of `peft_model` with TRL's DPO trainer, and return the loss."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in pair_rows]
    trainer = DPOTrainer(
        peft_model,
        ref_model=AutoModelForCausalLM.from_pretrained(model_directory),
        args=DPOConfig(output_directory, beta=0.1, bf16=False, use_cpu=True, report_to=[]),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    loss = trainer.compute_loss(peft_model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss.item()


def encode_row(model, row):
    prompt = (Message("user", row["prompt"]),)
    return DPOExample(
        chosen=model.encode_example(prompt, Completion(row["chosen"])),
        rejected=model.encode_example(prompt, Completion(row["rejected"])),
        beta=0.1,
        nll_weight=0,
    )


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize("gradient_checkpointing", [False, True])
def test_forward_backward_matches_trl_loss_and_gradients(
    make_tiny_model,
    load_model,
    make_peft_model,
    tokenizer,
    pair_rows,
    tmp_path,
    architecture,
    gradient_checkpointing,
):
    model_directory = make_tiny_model(architecture)
    peft_model = make_peft_model(model_directory)
    peft_model.save_pretrained(tmp_path)
    expected_loss = run_trl_backward(
        peft_model,
        model_directory=model_directory,
        tokenizer=tokenizer,
        pair_rows=pair_rows,
        output_directory=tmp_path / "trl",
    )

    model = load_model(model_directory)
    examples = [encode_row(model, row) for row in pair_rows]
    with model.activate_runner() as runner:
        ref_logprobs = forward_no_grad(runner, examples, DPOExample.compute_ref_logprobs)
        examples = list(map(DPOExample.with_ref_logprobs, examples, ref_logprobs))
        adapter = {
            name: [matrix.to(runner.device).requires_grad_() for matrix in matrices]
            for name, matrices in load_adapter(tmp_path).items()
        }
        runner.limits.max_num_batched_tokens = 100
        runner.limits.max_activation_tokens = 0 if gradient_checkpointing else 10**6
        with runner.activate_adapters([adapter]):
            losses = forward_backward(
                runner,
                examples,
                loss_weights=[1 / len(examples) for _ in examples],
                parameters=[matrix for matrices in adapter.values() for matrix in matrices],
            )

    assert runner.gradient_checkpointing == gradient_checkpointing
    assert sum(losses) / len(losses) == pytest.approx(expected_loss, abs=1e-4)
    for name, matrices in adapter.items():
        for matrix_name, matrix in zip("AB", matrices, strict=True):
            expected = peft_model.get_parameter(f"base_model.model.{name}.lora_{matrix_name}.default.weight")
            torch.testing.assert_close(matrix.grad.cpu(), expected.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "lfm2"])
def test_cached_prefix_preserves_losses_and_is_computed_once(
    make_tiny_model, load_model, monkeypatch, architecture
):
    prefix = tuple(range(5, 5 + MIN_CACHED_PREFIX_TOKENS))
    prompts = [(*prefix, *[index] * 30) for index in range(5, 10)] + [(9, 8, 7), prefix[:40]]
    examples = [SFTExample(ScoringRequest((*prompt, 3, 4), len(prompt))) for prompt in prompts]
    with load_model(make_tiny_model(architecture)).activate_runner() as runner:
        expected = [float(compute_losses(runner, [example], runner.empty_prefix)[0]) for example in examples]
        token_counts, forward = [], runner.forward
        monkeypatch.setattr(
            runner, "forward", lambda ids, *rest: token_counts.append(len(ids)) or forward(ids, *rest)
        )
        runner.limits.max_num_batched_tokens = 32
        losses = forward_no_grad(runner, examples, compute_losses)
    assert list(map(float, losses)) == pytest.approx(expected, abs=1e-4)
    assert sum(count >= len(prefix) for count in token_counts) == runner.supports_prefix_sharing


def test_frozen_prefix_gradients_match_transformers_with_detached_cache(
    make_tiny_model, load_model, make_peft_model, tmp_path
):
    prefix = tuple(range(5, 5 + MIN_CACHED_PREFIX_TOKENS))
    suffixes = [(7, 8, 9, 10), (11, 12, 13, 14)]
    peft_model = make_peft_model(make_tiny_model())
    peft_model.save_pretrained(tmp_path)
    for suffix in suffixes:
        with torch.no_grad():
            cache = peft_model(torch.tensor([prefix]), use_cache=True).cache
        logits = peft_model(torch.tensor([suffix[:-1]]), cache=cache).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(suffix[1:])).backward()

    examples = [SFTExample(ScoringRequest(prefix + suffix, len(prefix) + 1)) for suffix in suffixes]
    with load_model(make_tiny_model()).activate_runner() as runner:
        adapter = {
            name: [matrix.to(runner.device).requires_grad_() for matrix in matrices]
            for name, matrices in load_adapter(tmp_path).items()
        }
        parameters = [matrix for matrices in adapter.values() for matrix in matrices]
        with runner.activate_adapters([adapter]):
            forward_backward(
                runner, examples, loss_weights=[1, 1], parameters=parameters, freezes_prefix=True
            )
    for name, matrices in adapter.items():
        for matrix_name, matrix in zip("AB", matrices, strict=True):
            expected = peft_model.get_parameter(f"base_model.model.{name}.lora_{matrix_name}.default.weight")
            torch.testing.assert_close(matrix.grad.cpu(), expected.grad, atol=1e-4, rtol=1e-3)
