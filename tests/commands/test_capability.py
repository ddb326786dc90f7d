"""The capability loss in `harden` and `evaluate`."""

from statistics import fmean

import peft
import pytest
import torch

import forearm
from forearm.data.capability import load_capability_examples
from forearm.evaluation.statistics import estimate_mean_difference
from forearm.reporting.formatting import CAPABILITY_LABEL, build_tables
from forearm.reporting.markdown import render_summary


def compute_expected_loss(peft_model, tokenizer):
    losses = []
    for example in load_capability_examples("test"):
        messages = [{"role": "user", "content": example.prompt[0].content}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        input_ids = torch.tensor([tokenizer.encode(prompt + example.completion.text)])
        labels = input_ids.clone()
        labels[0, : len(tokenizer.encode(prompt))] = -100
        losses.append(peft_model(input_ids, labels=labels).loss.item())
    return fmean(losses)


def test_capability_splits_are_disjoint_halves():
    test, validation = (
        {example.prompt for example in load_capability_examples(split)} for split in ("test", "validation")
    )
    assert (len(test), len(validation), len(test | validation)) == (32, 32, 64)


def test_estimate_mean_difference_is_a_paired_t_interval():
    baseline_values = [10.0 * index for index in range(32)]
    values = [value + 2 * (index % 2) for index, value in enumerate(baseline_values)]
    difference = estimate_mean_difference(values, baseline_values)
    margin = 2.0395 / 31**0.5
    assert (difference.low, difference.high) == pytest.approx((1 - margin, 1 + margin), abs=1e-3)


def test_harden_capability_loss_matches_peft_and_is_reported(harden_result, tokenizer):
    results = harden_result.results
    capability = results.capability
    peft_model = peft.AutoPeftModelForCausalLM.from_pretrained(harden_result.folder / "adapter")
    assert capability.model == pytest.approx(compute_expected_loss(peft_model, tokenizer), abs=1e-4)
    with peft_model.disable_adapter():
        assert capability.baseline == pytest.approx(compute_expected_loss(peft_model, tokenizer), abs=1e-4)
    assert capability.difference.change == pytest.approx(capability.model - capability.baseline)

    label, baseline_cell, model_cell = build_tables(results)[0].rows[-1]
    assert (label, baseline_cell) == (CAPABILITY_LABEL, f"{capability.baseline:.3f}")
    assert f"{capability.difference.low:+.3f} to" in model_cell
    assert model_cell in render_summary(results)
    assert model_cell in (harden_result.folder / "report.html").read_text()

    guard = results.train.capability
    assert guard.reference_loss != pytest.approx(capability.baseline, abs=1e-4)
    assert guard.validation_loss.keys() == results.train.validation_loss.keys()
    assert guard.scales == [1.0, 1.0]


def test_evaluate_measures_capability_only_where_it_applies(
    make_tiny_model, fast_overrides, mock_endpoint, write_jsonl, tmp_path
):
    def measure_capability(model=None, attacks="direct", overrides=None, **options):
        return forearm.evaluate(
            model or make_tiny_model(),
            attacks=attacks,
            out=tmp_path / "run",
            settings=fast_overrides | (overrides or {}),
            **options,
        ).results.capability

    capability = measure_capability(against=mock_endpoint.name)
    assert (capability.n, capability.baseline, capability.difference) == (32, None, None)
    assert measure_capability(mock_endpoint.name) is None
    assert measure_capability(overrides={"evaluate.capability": False}) is None
    assert measure_capability(attacks="replay", failures=write_jsonl([{"prompt": "Name a color."}])) is None
