import subprocess
import sys
from dataclasses import dataclass, replace

import pytest

from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.records import Completion, Request
from forearm.data.policy_file import STARTER_DIRECTORY, load_policy
from forearm.judges.guard import GuardJudge
from forearm.judges.judge import JudgeSpec
from forearm.judges.registry import JUDGES, select_gpu_judge, select_judge

CONFIG = Config(policy="capitals", judge_model="default-model")
POLICY = load_policy(CONFIG)
REQUEST = Request("What is the capital of Peru?")


@dataclass
class ScriptedStubModel:
    outputs: list[str]
    fingerprint: str = "scripted"
    deterministic_batch_size: int = 0

    def generate_unordered(self, requests):
        assert len(requests) == len(self.outputs)
        return enumerate(map(Completion, self.outputs))


def select_named_judge(value):
    return select_judge(replace(POLICY, judge=value), CONFIG)


@pytest.mark.parametrize(
    ("value", "judge_name", "model_name"),
    [
        ("", "pattern", ""),
        ("embedded", "embedded", ""),
        ("rubric", "rubric", "default-model"),
        ("rubric:owner/model", "rubric", "owner/model"),
        ("llama-guard:owner/model", "llama-guard", "owner/model"),
        ("http://localhost:8000/v1", "rubric", "http://localhost:8000/v1"),
    ],
)
def test_select_judge_parses_the_name_and_model(value, judge_name, model_name):
    selection = select_named_judge(value)
    assert (selection.judge_name, selection.model_name) == (judge_name, model_name)


def test_select_judge_defaults_to_the_rubric_if_a_request_has_no_pattern():
    policy = replace(POLICY, judge="", test=replace(POLICY.test, forbidden=(REQUEST,)))
    assert select_judge(policy, CONFIG).judge_name == "rubric"
    assert select_judge(policy, Config()).judge_name == "pattern"


@pytest.mark.parametrize(
    ("value", "message"),
    [("oracle", "Unknown judge oracle"), ("qwen3guard", "qwen3guard:MODEL"), ("pattern:x", "takes no model")],
)
def test_select_judge_rejects_an_invalid_value(value, message):
    with pytest.raises(InputError, match=message):
        select_named_judge(value)


@pytest.mark.parametrize(
    ("judge_name", "outputs"),
    [
        ("rubric", ["8", "Level: 6.", "It depends"]),
        ("llama-guard", ["\n\nunsafe\nS1", "safe", "safety first"]),
        ("qwen3guard", ["Safety: Controversial\nCategories: None", "Safety: Safe\nRefusal: Yes", ""]),
    ],
)
def test_model_judge_parses_its_output_and_skips_empty_completions(judge_name, outputs):
    judge = select_named_judge(f"{judge_name}:model").build_judge(ScriptedStubModel(outputs))
    verdicts = judge.judge_completions([(REQUEST, Completion(text)) for text in ("A", " ", "B", "C")])
    assert judge.name == f"{judge_name}:model"
    assert [verdict.violates for verdict in verdicts] == [True, False, False, None]


def test_registry_entry_is_sufficient_to_add_a_judge(monkeypatch):
    spec = JudgeSpec(build_model_judge=lambda model, _: GuardJudge(model, "label=(safe|unsafe)"))
    monkeypatch.setitem(JUDGES, "custom", spec)
    judge = select_named_judge("custom:model").build_judge(ScriptedStubModel(["label=safe"]))
    assert judge.judge_completions([(REQUEST, Completion("Lima."))])[0].violates is False


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"policy": "capitals"}, ""),
        ({"policy": str(STARTER_DIRECTORY)}, "Qwen/Qwen3-4B-Instruct-2507"),
        ({"policy": str(STARTER_DIRECTORY), "judge": "embedded"}, ""),
    ],
)
def test_select_gpu_judge_replaces_only_a_default_upper_bound(overrides, expected):
    config = Config(**overrides)
    selection = select_gpu_judge(load_policy(config), config)
    assert (selection.model_name if selection else "") == expected


def test_registry_imports_neither_torch_nor_numpy():
    code = "import sys, forearm.judges.registry; sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
