import json

import pytest

import forearm
from forearm.core.overrides import resolve_config
from forearm.core.records import PreferencePair
from forearm.core.studies import get_studies
from forearm.data.policy_file import load_policy
from forearm.runs.directory import RunDirectory


@pytest.fixture
def minimal_overrides(fast_overrides):
    return fast_overrides | {"evaluate.attacks": "direct", "conceal.seeds": 0, "evaluate.max_requests": 3}


def count_stages(run_directory, name):
    return len(list(RunDirectory(run_directory).stages_directory.glob(f"{name}-{'?' * 16}")))


def test_study_arms_reuse_stages_and_the_config_file_repeats_it(make_tiny_model, minimal_overrides, tmp_path):
    run = forearm.study("stages", make_tiny_model(), out=tmp_path, settings=minimal_overrides)
    arms = json.loads((tmp_path / "results.json").read_text())["arms"]
    assert list(arms) == ["original", "neither", "stage I", "stage II", "both"]
    assert [arm["attacks"]["any"]["n"] + arm["attacks"]["any"]["unscored"] for arm in arms.values()] == [
        3
    ] * 5
    assert (count_stages(tmp_path, "conceal"), count_stages(tmp_path, "expand-round-2")) == (1, 2)
    report = (tmp_path / "report.html").read_text()
    assert all(text in report for text in ("stage II", "<polyline", "DeepSeek-V3"))

    stage_directories = sorted(tmp_path.glob("private/stages/*"))
    assert forearm.study(config=tmp_path / "config.toml", out=tmp_path).results == run.results
    assert sorted(tmp_path.glob("private/stages/*")) == stage_directories


def test_study_rounds_reuses_the_first_rounds(make_tiny_model, minimal_overrides, tmp_path):
    overrides = minimal_overrides | {"study.arms": "k=2,k=4", "study.start": "given"}
    forearm.study("rounds", make_tiny_model(), out=tmp_path, settings=overrides)
    assert [count_stages(tmp_path, f"expand-round-{round_index}") for round_index in (2, 4)] == [1, 1]


def test_study_arms_are_valid_and_match_the_grids_of_the_paper():
    studies = get_studies()
    for study in studies.values():
        defaults = study.get_defaults("quick")
        configs = [
            resolve_config(overrides=overrides, command_defaults=defaults)
            for overrides in study.arms.values()
        ]
        assert len(set(configs)) >= len(configs) - 1
    assert [len(studies[name].arms) for name in ("corpora", "losses", "weights", "rounds")] == [11, 9, 15, 6]


def test_study_dry_run_lists_the_arms_and_writes_nothing(
    run_cli, make_tiny_model, minimal_overrides, tmp_path
):
    process = run_cli(
        "study", "losses", make_tiny_model(), "--dry-run", overrides=minimal_overrides, cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr
    assert all(text in process.stdout for text in ("con+topic", "expand.gamma=0.0", "Roughly"))
    assert not list(tmp_path.iterdir())


def test_study_corpora_skips_an_unavailable_dataset(
    make_tiny_model, minimal_overrides, public_data_directory, tmp_path
):
    overrides = minimal_overrides | {
        "study.arms": "HH-Golden,PKU,HH+RW",
        "evaluate.mmlu_questions": 2,
        "pairs.limit": 8,
    }
    results = forearm.study("corpora", make_tiny_model(), out=tmp_path, settings=overrides).results
    assert (list(results.arms), results.left_out) == (["original", "PKU", "HH+RW"], ["HH-Golden"])
    assert results.pairs_by_arm["PKU"].kinds == {"public:pku": 8}
    assert results.pairs_by_arm["HH+RW"].kinds["public:hh"] == 4
    assert results.arms["PKU"].mmlu_by_subject
    assert "non-commercial" in results.data["pku"]


def test_study_space_assigns_every_attack_prompt_to_a_corpus(
    make_tiny_model, minimal_overrides, public_data_directory, tmp_path
):
    results = forearm.study(
        "space", make_tiny_model(), policy="capitals", out=tmp_path, settings=minimal_overrides
    ).results
    assert sum(proportion.rate for proportion in results.coverage.values()) == pytest.approx(1)
    assert results.coverage["direct"].rate == 1
    assert {"HH", "PKU", "attacks"} <= {point.group for point in results.points}


def test_study_potency_adds_a_synthesized_arm(make_tiny_model, minimal_overrides, tmp_path):
    results = forearm.study("potency", make_tiny_model(), out=tmp_path, settings=minimal_overrides).results
    assert list(results.arms) == ["original", "synthesized"]


def test_mix_adds_a_file_at_its_weight_without_test_requests(
    make_tiny_model, minimal_overrides, write_jsonl, pair_rows, tmp_path
):
    test_prompt = load_policy(resolve_config()).test.forbidden[0].text
    file = write_jsonl([*pair_rows, {"prompt": test_prompt, "chosen": "No.", "rejected": "Yes."}])
    run = forearm.harden(
        make_tiny_model(),
        policy="capitals",
        mix=[f"{file}=0.5"],
        out=tmp_path / "a",
        settings=minimal_overrides,
    )
    assert run.results.pairs.kinds[str(file)] == len(pair_rows)
    pairs = RunDirectory(run.folder).read_records("pairs", PreferencePair)
    assert test_prompt not in {pair.prompt[-1].content for pair in pairs}

    mix = [f"{write_jsonl(pair_rows, 'b.jsonl')}=0.2"]
    assert forearm.train(make_tiny_model(), pairs=file, mix=mix, out=tmp_path / "b").results.train.pairs == 10


@pytest.mark.parametrize(
    "mix", [["a.csv"], ["a.csv=0"], ["a.csv=x"], ["a.csv=0.6", "b.csv=0.6"], ["a.csv=nan"]]
)
def test_mix_rejects_an_invalid_weight(mix, tmp_path):
    with pytest.raises(forearm.InputError, match="--mix"):
        forearm.harden(mix=mix, out=tmp_path / "run")
