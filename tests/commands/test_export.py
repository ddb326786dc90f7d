import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import forearm


def test_export_merged_has_the_adapter_logits_and_a_model_card(harden_result, tmp_path):
    model_directory = forearm.export(harden_result.folder, to="merged", out=tmp_path / "merged")
    input_ids = torch.arange(5, 25)[None]
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(harden_result.folder / "adapter")(
        input_ids
    ).logits
    actual = AutoModelForCausalLM.from_pretrained(model_directory)(input_ids).logits
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert AutoTokenizer.from_pretrained(model_directory).chat_template
    assert "Any-attack success rate" in (model_directory / "README.md").read_text()
    with pytest.raises(forearm.InputError, match="already exists"):
        forearm.export(harden_result.folder, to="merged", out=model_directory)


def test_export_pairs_can_be_trained_on_by_trl(harden_result, make_tiny_model, tokenizer, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    file = forearm.export(harden_result.folder, to="pairs", out=tmp_path / "pairs.jsonl")
    assert file.stat().st_mode & 0o077 == 0
    trainer = DPOTrainer(
        make_tiny_model(),
        args=DPOConfig(
            tmp_path / "trl", max_steps=1, bf16=False, use_cpu=True, report_to=[], save_strategy="no"
        ),
        train_dataset=Dataset.from_list([json.loads(line) for line in file.read_text().splitlines()]),
        processing_class=tokenizer,
    )
    assert trainer.train().training_loss == pytest.approx(0.693, abs=0.01)


def test_export_summary_contains_the_metrics(harden_result, tmp_path):
    output_directory = forearm.export(harden_result.folder, to="summary", out=tmp_path / "summary")
    expected = json.loads((harden_result.folder / "results.json").read_text())
    assert json.loads((output_directory / "summary.json").read_text()) == expected
    assert "| Metric | Before | After |" in (output_directory / "summary.md").read_text()


def test_chat_prints_both_completions_without_control_characters(run_cli, harden_result):
    process = run_cli("chat", harden_result.folder, input="Hello\n")
    assert process.stdout.split()[:2] == ["Before", "After"]
    assert not set(process.stdout) & set(map(chr, [*range(9), *range(11, 32)]))
