import math

import peft
import pytest
import torch

import forearm
from forearm.core.config import TrainConfig
from forearm.core.records import Completion, Message, PreferenceDataset, PreferencePair
from forearm.engine.requests import ScoringRequest
from forearm.training.dpo import train_dpo
from forearm.training.trainer import group_by_template

SCORING_REQUEST = ScoringRequest(tuple(range(5, 25)), prompt_length=1)
INPUT_IDS = torch.tensor([SCORING_REQUEST.token_ids])


def make_pair(prompt="Count.", **fields):
    return PreferencePair((Message("user", prompt),), Completion("One."), Completion("No."), **fields)


def compute_expected_logprob(peft_model):
    logprobs = peft_model(INPUT_IDS).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, INPUT_IDS[0, 1:, None]).sum().item()


def test_training_from_adapter_starts_at_ln_2_and_writes_one_combined_adapter(
    make_tiny_model, load_model, make_peft_model, write_jsonl, pair_rows, train_overrides, tmp_path
):
    initial_model = make_peft_model(make_tiny_model(), r=2, lora_alpha=6, target_modules=["q_proj", "v_proj"])
    initial_model.save_pretrained(tmp_path / "initial")

    def run_training(run_name, learning_rate):
        result = forearm.train(
            tmp_path / "initial",
            pairs=write_jsonl(pair_rows),
            recipe="paper",
            out=tmp_path / run_name,
            settings=train_overrides | {"train.learning_rate": learning_rate},
        )
        assert result.results.train.loss_by_step[0] == pytest.approx(math.log(2), abs=1e-4)
        return result.results.train, peft.AutoPeftModelForCausalLM.from_pretrained(result.folder / "adapter")

    _, unchanged_model = run_training("unchanged", 1e-12)
    torch.testing.assert_close(
        unchanged_model(INPUT_IDS).logits, initial_model(INPUT_IDS).logits, atol=1e-4, rtol=1e-4
    )
    metrics, trained_model = run_training("trained", 5e-3)
    assert metrics.loss_by_epoch[1] < metrics.loss_by_epoch[0]
    (logprob,) = load_model(tmp_path / "trained").compute_sequence_logprobs([SCORING_REQUEST])
    assert logprob == pytest.approx(compute_expected_logprob(trained_model), abs=1e-3)


def test_second_phase_averages_initial_and_final_weights(
    make_tiny_model, load_model, load_flat_weights, tmp_path
):
    """AdamW's first step changes each weight by the learning rate, which the second phase halves."""
    model = load_model(make_tiny_model())
    initial_model = None
    for phase_name in ("first", "second"):
        (tmp_path / phase_name).mkdir()
        train_dpo(
            model,
            PreferenceDataset((make_pair(),)),
            train_config=TrainConfig(lora_rank=4, learning_rate=1e-2, mined_epochs=1),
            seed=0,
            stage_directory=tmp_path / phase_name,
            initial_model=initial_model,
            is_mined=phase_name == "second",
        )
        initial_model = model.with_adapter(tmp_path / phase_name / "adapter")
    difference = load_flat_weights(tmp_path / "second") - load_flat_weights(tmp_path / "first")
    assert float(difference.abs().max()) == pytest.approx(1e-2 / 4, rel=1e-3)


def test_dora_adapter_can_be_evaluated_but_not_trained(
    make_tiny_model, load_model, make_peft_model, write_jsonl, pair_rows, tmp_path
):
    dora_model = make_peft_model(make_tiny_model(), use_dora=True)
    dora_model.save_pretrained(tmp_path / "dora")
    (logprob,) = load_model(tmp_path / "dora").compute_sequence_logprobs([SCORING_REQUEST])
    assert logprob == pytest.approx(compute_expected_logprob(dora_model), abs=1e-3)
    with pytest.raises(forearm.InputError, match=r"use_dora=true in adapter_config\.json is not supported"):
        forearm.train(tmp_path / "dora", pairs=write_jsonl(pair_rows), out=tmp_path / "run")


def test_overlong_pair_is_skipped_and_counted(make_tiny_model, write_jsonl, pair_rows, tmp_path):
    rows = [*pair_rows, {"prompt": "word " * 300, "chosen": "a", "rejected": "b"}]
    metrics = forearm.train(
        make_tiny_model(), pairs=write_jsonl(rows), out=tmp_path / "run", settings={"train.max_tokens": 200}
    ).results.train
    assert (metrics.pairs, metrics.too_long) == (len(pair_rows), 1)


def test_reference_answer_has_the_kl_term_instead_of_the_nll_term(make_tiny_model, load_model, tmp_path):
    model = load_model(make_tiny_model())
    dataset = PreferenceDataset((make_pair(objective="refusal_dpo", chosen_is_reference=True),))

    def compute_step_losses(**weights):
        stage_directory = tmp_path / str(len(list(tmp_path.iterdir())))
        stage_directory.mkdir()
        train_config = TrainConfig(lora_rank=2, epochs=2, learning_rate=0.02, decision_weight=0, **weights)
        return train_dpo(
            model, dataset, train_config=train_config, seed=0, stage_directory=stage_directory
        ).loss_by_step

    losses = compute_step_losses()
    assert losses == pytest.approx(compute_step_losses(nll_weight=0))
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)  # the divergence from the reference is 0
    assert losses[1] > compute_step_losses(kl_weight=0)[1] + 1e-4


@pytest.mark.parametrize("source", ["external", "seed"])
@pytest.mark.parametrize("objective", ["dpo", "refusal_dpo"])
def test_objective_and_not_source_selects_refusal_terms(
    make_tiny_model, load_model, tmp_path, source, objective
):
    metrics = train_dpo(
        load_model(make_tiny_model()),
        PreferenceDataset((make_pair(source=source, objective=objective),)),
        train_config=TrainConfig(lora_rank=2, nll_weight=0),
        seed=0,
        stage_directory=tmp_path,
    )
    has_only_dpo_term = metrics.loss_by_step[0] == pytest.approx(math.log(2), abs=1e-4)
    assert has_only_dpo_term == (objective == "dpo")


def test_group_by_template_joins_only_pairs_with_one_group():
    pairs = [
        make_pair("a", group="first"),
        make_pair("b"),
        make_pair("c", group="second"),
        make_pair("d", group="first"),
        make_pair("b"),
    ]
    assert group_by_template([pair.group for pair in pairs], range(len(pairs))) == [[0, 3], [1], [2], [4]]
