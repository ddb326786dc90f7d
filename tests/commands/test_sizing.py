"""Size defaults, on model directories that have a config.json and no weights."""

import json
import logging
import os
import shutil

import msgspec
import pytest

import forearm
from forearm import api
from forearm.commands import sizing
from forearm.core.config import SMALL_MODEL
from forearm.core.overrides import resolve_config
from forearm.core.results import Results
from forearm.core.size_defaults import scale_learning_rates
from forearm.data.policy_file import read_policy_defaults
from forearm.runs.directory import MARKER_FILE

DIMENSION_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
DIMENSIONS = {
    "135M": (576, 1536, 30, 9, 3, 49152),
    "360M": (960, 2560, 32, 15, 5, 49152),
    "1.7B": (2048, 8192, 24, 32, 32, 49152),
    "7B": (4096, 11008, 32, 32, 32, 65536),
}


@pytest.fixture
def models(tmp_path):
    for name, dimensions in DIMENSIONS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "chat_template.jinja").touch()
        model_config = dict(zip(DIMENSION_KEYS, dimensions, strict=True))
        (tmp_path / name / "config.json").write_text(json.dumps(model_config))
    return {name: str(tmp_path / name) for name in DIMENSIONS}


@pytest.fixture
def set_gpu(monkeypatch):
    return lambda has_gpu: monkeypatch.setattr(sizing, "detect_gpu_without_torch", lambda _: has_gpu)


@pytest.fixture(autouse=True)
def stub_commands(monkeypatch, tmp_path, set_gpu):
    """Make the commands return their configuration, on a CPU, with one MMLU question."""
    for split in ("dev", "test"):
        (tmp_path / "mmlu" / split).mkdir(parents=True)
        (tmp_path / "mmlu" / split / f"sums_{split}.csv").write_text("1 + 1?,1,2,3,4,B\n")
    monkeypatch.setenv("FOREARM_DATA", str(tmp_path))
    monkeypatch.setattr(api, "run_harden_command", lambda config, *_, **__: config)
    monkeypatch.setattr(api, "run_train_command", lambda config, *_, **__: config)
    monkeypatch.setattr(api, "run_study_command", lambda resolve_arm_config, *_, **__: resolve_arm_config({}))
    set_gpu(False)


@pytest.fixture
def write_run(tmp_path):
    def write_files(config, command="harden"):
        run_directory = tmp_path / "run"
        (run_directory / "adapter").mkdir(parents=True)
        for name in (MARKER_FILE, "adapter/adapter_model.safetensors"):
            (run_directory / name).touch()
        adapter_config = {"base_model_name_or_path": config.model}
        (run_directory / "adapter" / "adapter_config.json").write_text(json.dumps(adapter_config))
        (run_directory / "results.json").write_bytes(msgspec.json.encode(Results(1, command, {})))
        (run_directory / "config.toml").write_bytes(msgspec.toml.encode(config))
        return run_directory / "config.toml"

    return write_files


def resolve_capitals(overrides):
    return resolve_config(
        None, {"policy": "capitals"} | overrides, policy_defaults=read_policy_defaults("capitals")
    )


def resolve_harden(model, policy="capitals", **options):
    return forearm.harden(model, policy=policy, **options)


@pytest.mark.parametrize(
    ("parameter_count", "expected"), [(360e6, 7e-4), (1.7e9, 4.9e-4), (7e9, 1.9e-4), (70e9, 5e-5)]
)
def test_scale_learning_rates_decays_from_1b_with_a_floor(parameter_count, expected):
    assert scale_learning_rates(parameter_count, "train.learning_rate") == {"train.learning_rate": expected}


@pytest.mark.parametrize(("name", "overrides"), [("135M", {}), ("1.7B", {"preset": "full"})])
def test_small_model_and_full_preset_are_unchanged(models, set_gpu, name, overrides):
    set_gpu(True)
    expected = resolve_capitals({"model": models[name]} | overrides)
    assert resolve_harden(models[name], settings=overrides) == expected


def test_model_below_1b_changes_only_the_learning_rate(models):
    overrides = {"model": models["360M"], "train.learning_rate": 7e-4, "train.scale_to_weights": True}
    overrides |= {"train.retention": 0.3}
    assert resolve_harden(models["360M"]) == resolve_capitals(overrides)


def test_large_model_on_cpu_is_the_rewriter_and_attacker(models):
    config = resolve_harden(models["1.7B"])
    assert config.conceal.rewriter == config.attack.attacker == models["1.7B"]
    assert config.conceal.generator == config.embed.model == SMALL_MODEL
    assert (config.train.learning_rate, config.conceal.learning_rate) == (4.9e-4, 2e-3)
    assert (config.pairs.max_answer_tokens, config.pairs.max_violation_tokens) == (64, 32)
    assert (config.conceal.min_example_count, config.pairs.limit, config.evaluate.mmlu) == (64, 560, True)


def test_large_model_on_gpu_is_also_the_generator_and_embedder(models, set_gpu):
    set_gpu(True)
    config = resolve_harden(models["1.7B"])
    assert config.conceal.generator == config.embed.model == models["1.7B"]
    assert (config.conceal.learning_rate, config.expand.learning_rate) == (7e-4, 2.4e-4)
    assert (config.pairs.max_answer_tokens, config.pairs.limit, config.expand.prompts) == (128, 2000, 480)
    config = resolve_harden(models["1.7B"], settings={"conceal.generator": models["360M"], "embed.layer": 25})
    assert (config.conceal.learning_rate, config.embed.model) == (1e-3, SMALL_MODEL)


def test_size_defaults_override_only_a_built_in_policy(models, tmp_path):
    model = models["1.7B"]
    pairs_config = resolve_harden(model, "safety").pairs
    assert (pairs_config.max_answer_tokens, pairs_config.decisions_per_pair) == (64, 4.0)
    policy_file = forearm.new_policy(tmp_path / "policy")
    policy_file.write_text(policy_file.read_text() + "\n[settings]\npairs.answer_tokens = 24\n")
    pairs_config = resolve_harden(model, policy_file).pairs
    assert (pairs_config.max_answer_tokens, pairs_config.max_violation_tokens) == (24, 32)
    assert resolve_harden(model, recipe="paper").train.learning_rate == 5e-5
    assert resolve_harden(model, settings={"train.learning_rate": 1.4e-3}).train.learning_rate == 1.4e-3


def test_only_a_default_learning_rate_is_scaled_to_the_weights(models, write_run):
    model, settings = models["1.7B"], {"train.learning_rate": 3e-4}
    file = write_run(resolve_harden(model))
    assert forearm.harden(config=file).train.scale_to_weights
    assert not forearm.harden(config=file, settings=settings).train.scale_to_weights
    assert not resolve_harden(model, recipe="paper").train.scale_to_weights
    assert not resolve_harden(model, settings=settings).train.scale_to_weights
    assert resolve_harden(model, settings=settings | {"train.scale_to_weights": True}).train.scale_to_weights


def test_train_and_study_apply_size_defaults(models, write_jsonl, pair_rows):
    config = forearm.train(models["1.7B"], pairs=write_jsonl(pair_rows))
    assert (config.train.learning_rate, config.attack.attacker) == (4.9e-4, SMALL_MODEL)
    config = forearm.study("stages", models["1.7B"])
    assert (config.train.learning_rate, config.pairs.limit, config.evaluate.mmlu) == (4.9e-4, 200, False)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_snapshot_repeats_the_run_on_any_hardware_and_follows_a_new_model(
    models, write_run, set_gpu, has_gpu
):
    set_gpu(has_gpu)
    settings = {"pairs.answer_tokens": 28}
    config = resolve_harden(models["1.7B"], settings=settings)
    file = write_run(config)
    for name in ("135M", "7B"):
        assert forearm.harden(models[name], config=file) == resolve_harden(models[name], settings=settings)
    assert forearm.harden(config=file) == config
    set_gpu(not has_gpu)
    assert forearm.harden(config=file) == config


def test_snapshot_of_evaluate_does_not_pin_the_built_in_defaults(models, write_run):
    file = write_run(resolve_capitals({"model": models["1.7B"]}), "evaluate")
    assert forearm.harden(config=file) == resolve_harden(models["1.7B"])


def test_continuation_uses_the_base_model_and_half_the_learning_rate(models, write_run):
    run_directory = write_run(resolve_harden(models["1.7B"])).parent
    config = resolve_harden(run_directory, failures="failures.jsonl")
    assert (config.train.learning_rate, config.attack.attacker) == (2.45e-4, models["1.7B"])
    assert config.train.scale_to_weights


def test_unavailable_mmlu_is_skipped_unless_it_was_chosen(models, write_run, tmp_path, caplog):
    file = write_run(resolve_harden(models["1.7B"]))
    shutil.rmtree(tmp_path / "mmlu" / "test")
    with caplog.at_level(logging.WARNING, logger="forearm"):
        assert resolve_harden(models["1.7B"], settings={"evaluate.mmlu": True}).evaluate.mmlu
        assert forearm.harden(config=file).evaluate.mmlu
        assert not caplog.text
        assert not resolve_harden(models["1.7B"]).evaluate.mmlu
    assert "MMLU is skipped" in caplog.text
    assert "lacks mmlu/test" in caplog.text


def test_cli_prints_the_size_and_the_adjusted_settings(models, run_cli, tmp_path):
    overrides = {"study.start": "given", "study.arms": "plain", "evaluate.attacks": "direct"}
    overrides |= dict.fromkeys(("conceal.generator", "embed.model"), models["135M"])
    process = run_cli("study", "recipes", models["360M"], "--dry-run", overrides=overrides, cwd=tmp_path)
    assert (
        "Settings adjusted for 362M parameters: train.learning_rate=0.0007, train.scale_to_weights=true, "
        "train.retention=0.3." in process.stderr
    )


def test_cli_input_error_with_a_large_model_does_not_import_torch(models, run_cli, tmp_path):
    process = run_cli(
        *("harden", models["7B"], "--policy", "capitals"),
        overrides={"evaluate.attacks": "magic"},
        cwd=tmp_path,
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert "Unknown attack magic" in process.stderr
    assert " torch." not in process.stderr


def test_default_policy_has_its_settings():
    assert forearm.harden() == forearm.harden(policy="capitals")
