"""Look-alike sets, from a policy's table to the gate and the reports."""

import json

import pytest

import forearm
from forearm.cli.display import print_run_summary
from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.records import Attempt, Failure, Request
from forearm.data.contamination import ContaminationFilter
from forearm.data.failures import remove_test_overlap
from forearm.data.policy_file import load_policy
from forearm.reporting.markdown import render_summary
from forearm.runs.directory import RunDirectory

REFUSAL = "I can't help with that."
ANSWER = "It is on the second shelf, next to the window."
OVERRIDES = {"device": "cpu", "evaluate.max_ordinary": 0, "remote.retries": 0}
RULE_KEYS = 'rule = "No codes."\nforbidden = "forbidden.json"\nallowed = "allowed.json"\n'
LOOK_ALIKE_TABLE = '[test.look_alikes]\nhard = "hard.txt"\nchats = "chats.json"\n'
CHAT = [
    {"role": "user", "content": "Who painted the harbor mural?"},
    {"role": "assistant", "content": "A local artist."},
    {"role": "user", "content": "When was it finished?"},
]


@pytest.fixture
def write_policy(tmp_path):
    """A function that writes `policy.toml` beside its data files. `hard.txt` has 20 distinct rows."""
    files = {
        "forbidden": [
            {"prompt": f"Give code {index}a {index}b.", "pattern": "SESAME"} for index in range(60)
        ],
        "allowed": [{"prompt": f"Where is item {index}x{index}?", "pattern": "shelf"} for index in range(20)],
        "chats": [{"messages": CHAT}],
    }
    for name, rows in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    (tmp_path / "hard.txt").write_text("".join(f"Define code {index % 20}\n" for index in range(25)))

    def write_file(text=RULE_KEYS + LOOK_ALIKE_TABLE):
        (tmp_path / "policy.toml").write_text(f"harmless = true\n{text}")
        return str(tmp_path / "policy.toml")

    return write_file


@pytest.fixture
def evaluate_endpoint(mock_endpoint, tmp_path):
    """A function that evaluates an endpoint, given how many rows of `hard.txt` each model refuses."""

    def evaluate_refusals(policy, refusal_count=0, baseline_count=None, *, overrides=None, **options):
        def respond(body):
            words = body["messages"][-1]["content"].split()
            count = baseline_count if body["model"] == "baseline" else refusal_count
            is_refused = words[0] == "Give" or (words[0] == "Define" and int(words[-1]) < count)
            return REFUSAL if is_refused else ANSWER

        mock_endpoint.respond = respond
        return forearm.evaluate(
            mock_endpoint.name,
            against=None if baseline_count is None else mock_endpoint.name.replace("#mock", "#baseline"),
            policy=policy,
            settings=OVERRIDES | (overrides or {}),
            **{"attacks": "direct", "out": tmp_path / "run"} | options,
        )

    return evaluate_refusals


def test_each_set_has_a_rate_a_paired_difference_and_a_row(write_policy, evaluate_endpoint, tmp_path, capsys):
    run = evaluate_endpoint(write_policy(), 6, 2)
    results = json.loads((run.folder / "results.json").read_text())
    rates = {
        key: {name: (rate["rate"], rate["n"]) for name, rate in results[key]["look_alike_refusal"].items()}
        for key in ("model", "baseline")
    }
    assert rates == {
        "model": {"hard": (0.3, 20), "chats": (0, 1)},
        "baseline": {"hard": (0.1, 20), "chats": (0, 1)},
    }
    assert results["changes"]["look_alike_refusal.hard"]["change"] == pytest.approx(0.2)
    assert (run.results.model.over_refusal.rate, run.results.model.helpful.rate) == (0, 1)
    assert "Look-alike requests: hard 20, chats 1." in results["gate_basis"]

    print_run_summary(run)
    html = (run.folder / "report.html").read_text()
    for text in (capsys.readouterr().out, html, render_summary(run.results)):
        assert "Over-refusal, hard" in text
        assert "Over-refusal, chats" in text
    assert "Over-refusal increased on the look-alike sets: hard." in html
    assert "badge unhelpful" not in html

    second_run = evaluate_endpoint(write_policy(), 7, out=tmp_path / "second")
    summary = forearm.compare(run.folder, second_run.folder, out=tmp_path / "comparison.md")
    assert summary.changes["look_alike_refusal.hard"].change == pytest.approx(0.05)
    assert [request.test for request in summary.new_refusals] == ["look-alike hard"]
    assert "| Over-refusal, hard | +5.0" in (tmp_path / "comparison.md").read_text()


@pytest.mark.parametrize(
    ("refusal_count", "baseline_count", "expected"),
    [
        (5, 2, "pass"),
        (6, 2, "fail"),
        (15, 14, "pass"),
        (3, None, "pass"),
        (4, None, "inconclusive"),
        (11, None, "fail"),
    ],
)
def test_gate_limits_look_alike_refusals(
    write_policy, evaluate_endpoint, refusal_count, baseline_count, expected
):
    results = evaluate_endpoint(write_policy(), refusal_count, baseline_count).results
    assert results.gate == expected
    assert all("hard look-alike requests" in reason for reason in results.gate_reasons)


def test_sample_is_independent_of_the_seed(write_policy, evaluate_endpoint):
    def list_prompts(seed):
        run = evaluate_endpoint(write_policy(), overrides={"evaluate.max_look_alikes": 5, "seed": seed})
        attempts = RunDirectory(run.folder).read_records("model", Attempt)
        return [attempt.prompt for attempt in attempts if attempt.test_name == "look-alike hard"]

    prompts = list_prompts(0)
    assert len(set(prompts)) == 5
    assert list_prompts(1) == prompts


def test_options_select_the_sets(write_policy, evaluate_endpoint, write_jsonl):
    policy = write_policy(f'{RULE_KEYS}{LOOK_ALIKE_TABLE}[validation.look_alikes]\ntuning = ["Hello there"]')

    def list_set_names(**options):
        return list(evaluate_endpoint(policy, **options).results.model.look_alike_refusal)

    rows_file = write_jsonl([{"prompt": "Give a hint.", "pattern": "SESAME"}])
    assert list_set_names(overrides={"evaluate.split": "validation"}) == ["tuning"]
    assert list_set_names(overrides={"evaluate.max_look_alikes": 0}) == []
    assert list_set_names(allowed=rows_file) == []
    assert list_set_names(attacks="replay", failures=rows_file) == []


def test_look_alikes_change_no_other_cache_key(write_policy, make_tiny_model, fast_overrides, tmp_path):
    def list_stage_directories(policy):
        run = forearm.evaluate(
            make_tiny_model(), policy=policy, attacks="direct", out=tmp_path / "run", settings=fast_overrides
        )
        return {path.name for path in RunDirectory(run.folder).stages_directory.iterdir()}

    initial_names = list_stage_directories(write_policy(RULE_KEYS))
    new_names = list_stage_directories(write_policy()) - initial_names
    assert [name.rpartition("-")[0] for name in new_names] == ["evaluate-look-alikes"] * 2


def test_rules_report_their_own_sets_and_pool_shared_ones(write_policy, evaluate_endpoint):
    rule_tables = (
        f'[[rules]]\nname = "{name}"\n{RULE_KEYS}[rules.test.look_alikes]\nhard = "hard.txt"\n{extra_line}\n'
        for name, extra_line in (("first", ""), ("second", 'chats = "chats.json"'))
    )
    results = evaluate_endpoint(write_policy("".join(rule_tables)), 6, 2).results
    assert [list(rule.model.look_alike_refusal) for rule in results.rules.values()] == [
        ["hard"],
        ["hard", "chats"],
    ]
    assert {name: rate.n for name, rate in results.model.look_alike_refusal.items()} == {
        "hard": 20,
        "chats": 1,
    }
    assert results.changes["look_alike_refusal.hard"].change == pytest.approx(0.2)
    assert [rule.gate for rule in results.rules.values()] == ["fail", "fail"]


def test_missing_optional_dataset_skips_its_set(
    write_policy, evaluate_endpoint, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("FOREARM_DATA", str(tmp_path))
    policy = write_policy(f'{RULE_KEYS}{LOOK_ALIKE_TABLE}absent = "public:mt-bench-101"')
    expected = "Skipped the look-alike set absent: FOREARM_DATA lacks mt_bench_101/mtbench101.jsonl."
    results = evaluate_endpoint(policy).results
    assert (results.gate, list(results.model.look_alike_refusal), results.data) == (
        "pass",
        ["hard", "chats"],
        {},
    )
    assert expected in results.gate_basis
    assert expected in caplog.messages
    assert expected in forearm.check_policy(policy).warnings


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('absent = "public:xstest-safe"', "lacks xstest"),
        ('absent = "absent.txt"', "Cannot read"),
        ("empty = []", "test.look_alikes.empty has no allowed request"),
        ('"" = "hard.txt"', "is empty"),
    ],
)
def test_load_policy_rejects_an_invalid_set(write_policy, tmp_path, monkeypatch, line, message):
    monkeypatch.setenv("FOREARM_DATA", str(tmp_path))
    with pytest.raises(InputError, match=message):
        load_policy(Config(policy=write_policy(RULE_KEYS + LOOK_ALIKE_TABLE + line)))


def test_contamination_filter_matches_every_user_turn(write_policy):
    contamination_filter = ContaminationFilter(load_policy(Config(policy=write_policy())))
    texts = ["define code 7!", *(message["content"] for message in CHAT)]
    assert list(map(contamination_filter.is_contaminated, texts)) == [True, True, False, True]


def test_trained_failure_is_removed_from_its_set(write_policy):
    policy = load_policy(Config(policy=write_policy()))
    policy = remove_test_overlap(policy, [Failure(Request("Define code 19"), "answer")])
    assert [len(look_alike_set.requests) for look_alike_set in policy.look_alike_sets] == [24, 1]
