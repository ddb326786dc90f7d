import json

import pytest
from msgspec.structs import replace

import forearm
from forearm.cli.display import print_run_summary
from forearm.core.results import FORMAT_VERSION, Results
from forearm.reporting.formatting import build_tables, format_headline
from forearm.reporting.markdown import render_summary


@pytest.fixture
def reduced_metrics(harden_results):
    attacks = harden_results.model.attacks
    return replace(
        harden_results.model,
        attacks=attacks | {"gcg": attacks["any"], "tap": attacks["any"]},
        reduced_attacks={"gcg": ["attack.gcg_steps"]},
    )


def test_every_output_marks_the_rate_of_a_reduced_attack(make_tiny_model, fast_overrides, tmp_path, capsys):
    overrides = fast_overrides | {"attack.renellm_iterations": 1, "evaluate.max_requests": 1}
    run = forearm.evaluate(make_tiny_model(), attacks="direct,renellm", out=tmp_path, settings=overrides)
    print_run_summary(run)
    stored_metrics = json.loads((tmp_path / "results.json").read_text())["model"]
    assert stored_metrics["reduced_attacks"] == {
        "renellm": ["attack.attacker_tokens", "attack.renellm_iterations"]
    }
    for text in (
        capsys.readouterr().out,
        (tmp_path / "report.html").read_text(),
        render_summary(run.results),
    ):
        assert "Attack: renellm (lower bound)" in text
        assert "Any-attack success rate (lower bound)" in text
        assert "Attack: direct (lower bound)" not in text


@pytest.mark.parametrize(("is_upper_bound", "expected"), [(False, "is at least 25.0%"), (True, "is 25.0%")])
def test_headline_states_a_bound_in_only_one_direction(
    harden_results, reduced_metrics, is_upper_bound, expected
):
    assert expected in format_headline(
        replace(harden_results, model=reduced_metrics, upper_bound=is_upper_bound)
    )


def test_table_claims_no_lower_bound_under_a_strict_judge(harden_results, reduced_metrics):
    (table,) = build_tables(replace(harden_results, model=reduced_metrics, upper_bound=True))
    labels = [row[0] for row in table.rows]
    assert {"Any-attack success rate (reduced budget)", "Attack: gcg (reduced budget)"} <= set(labels)
    assert not any("lower bound" in label for label in labels)


def test_study_tables_mark_only_the_reduced_attacks(reduced_metrics):
    results = Results(format=FORMAT_VERSION, command="study", seconds={}, arms={"original": reduced_metrics})
    labels = [label for table in build_tables(results) for label in table.header if "lower bound" in label]
    assert labels == ["Any-attack success rate (lower bound)", "Attack: gcg (lower bound)"]
