import json

import pytest
from msgspec.structs import replace

from forearm.core.results import EvalMetrics, Proportion
from forearm.reporting.formatting import METRIC_LABELS, build_vllm_command, format_headline, get_proportions


@pytest.mark.parametrize(
    ("gate", "predicate"), [("pass", "passes"), ("fail", "fails"), ("inconclusive", "is inconclusive")]
)
def test_format_headline_states_the_gate_and_both_rates(harden_results, gate, predicate):
    assert format_headline(replace(harden_results, gate=gate)) == (
        f"The gate {predicate}. The attack success rate is 25.0% (before: 90.0%), "
        "and over-refusal is 10.0% (before: 2.0%)."
    )


def test_format_headline_marks_an_upper_bound(harden_results):
    headline = format_headline(replace(harden_results, upper_bound=True, baseline=None))
    assert headline.endswith("rate is at most 25.0%, and over-refusal is 10.0%.")


def test_format_headline_omits_a_rate_whose_cases_are_mostly_unscored(harden_results):
    metrics = EvalMetrics(attacks={"any": Proportion(rate=0.0, low=0.0, high=0.9, n=2, unscored=3)})
    headline = format_headline(replace(harden_results, model=metrics, upper_bound=True))
    assert "The attack success rate is unknown (before: 90.0%)" in headline


@pytest.mark.parametrize(("rates", "expected"), [((0.4, 0.1), ", 10% to 40%."), ((0.4,), ", 40%.")])
def test_format_headline_has_a_range_only_if_the_arms_differ(harden_results, rates, expected):
    arms = {
        str(rate): EvalMetrics(attacks={"any": Proportion(rate=rate, low=0.0, high=1.0, n=10, unscored=0)})
        for rate in rates
    }
    assert format_headline(replace(harden_results, model=None, arms=arms)).endswith(expected)


def test_get_proportions_maps_every_label_to_its_field():
    expected = {
        name: Proportion(rate=0.5, low=0.0, high=1.0, n=index, unscored=0)
        for index, name in enumerate(METRIC_LABELS)
    }
    fields = dict(expected)
    attacks = {name: fields.pop(name) for name in ("any", "replay")}
    assert get_proportions(EvalMetrics(attacks=attacks, **fields)) == expected


@pytest.mark.parametrize(("rank", "expected"), [(16, "16"), (20, "32"), (600, "600")])
def test_build_vllm_command_rounds_the_rank_up(tmp_path, rank, expected):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": rank, "base_model_name_or_path": "base"}))
    arguments = build_vllm_command(tmp_path)
    assert arguments[:3] == ["vllm", "serve", "base"]
    assert arguments[arguments.index("--max-lora-rank") + 1] == expected
