import msgspec
import pytest

from forearm.core.config import ADAPTIVE_ATTACKS
from forearm.core.overrides import resolve_config


def test_resolve_config_full_paper_has_the_published_values():
    config = resolve_config(overrides={"preset": "full", "recipe": "paper"})
    assert (config.embed.model, config.embed.layer, config.embed.pooling) == ("Qwen/Qwen2.5-7B", 10, "last")
    assert (config.conceal.min_seed_pair_count, config.conceal.alpha) == (600, 0.8)
    assert (config.pairs.limit, config.pairs.allowed_fraction, config.train.epochs) == (3000, 0, 2)
    expand, train = config.expand, config.train
    assert (expand.rounds, expand.contrast_size) == (6, 8)
    assert (expand.delta, expand.phi, expand.gamma) == (0.6, 0.2, 0.2)
    assert (train.nll_weight, train.decision_weight, train.kl_weight) == (0, 0, 0)
    assert (config.evaluate.attacks, config.evaluate.max_requests) == (ADAPTIVE_ATTACKS, 50)


def test_resolve_config_applies_a_new_recipe_to_a_run_snapshot(tmp_path):
    file = tmp_path / "config.toml"
    file.write_bytes(msgspec.toml.encode(resolve_config(overrides={"pairs.limit": 24})))
    config = resolve_config(file, {"recipe": "paper"})
    assert (config.train.nll_weight, config.pairs.limit) == (0, 24)


@pytest.mark.parametrize("overrides", [{"recipe": "paper"}, {"preset": "full"}])
def test_resolve_config_keeps_explicit_values_in_a_file_with_preset_and_recipe(tmp_path, overrides):
    file = tmp_path / "config.toml"
    file.write_text('preset = "quick"\nrecipe = "default"\n[train]\nepochs = 1\nlearning_rate = 0.0014\n')
    train_config = resolve_config(file, overrides).train
    assert (train_config.epochs, train_config.learning_rate) == (1, 0.0014)


def test_resolve_config_disables_the_capability_guard_for_a_snapshot_that_predates_it(tmp_path):
    file = tmp_path / "config.toml"
    file.write_bytes(msgspec.toml.encode(resolve_config()).replace(b"max_capability_loss = 0.15\n", b""))
    assert resolve_config(file).train.max_capability_loss == 0
