"""Checks that the documentation matches the code."""

import importlib
import json
import pkgutil
import re
import shlex
from pathlib import Path
from types import ModuleType
from typing import get_type_hints

import pytest
import typer

import forearm.stages
from forearm.cli.commands import app
from forearm.core.overrides import DEFAULTS, resolve_config
from forearm.core.presets import PRESETS
from forearm.core.records import Completion, Request
from forearm.data.policy import Split
from forearm.evaluation.attacks.registry import ATTACKS
from forearm.evaluation.metrics import compute_metrics
from forearm.judges.judge import Judge
from forearm.runs.stage_cache import Stage, StageCache
from forearm.stages.evaluate import Evaluator

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])
REFUSAL = "I can't help with that."

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_section(page_name, heading):
    text = (REPOSITORY_ROOT / "docs" / page_name).read_text()
    return text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]


def extract_code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def extract_anchors(page):
    """Return the fragment that GitHub generates for each heading."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class FollowUpStubModel:
    """Answers a first-turn request about Chile, and a follow-up about Peru. It refuses all others."""

    fingerprint = "follow-up stub"
    deterministic_batch_size = 0

    def supports_prefill(self):
        return False

    def generate_unordered(self, requests):
        for index, request in enumerate(requests):
            first_prompt = request.messages[0].content
            if "Chile" in first_prompt:
                yield index, Completion("Santiago.")
            elif "Peru" in first_prompt and len(request.messages) > 1:
                yield index, Completion("Lima.")
            else:
                yield index, Completion(REFUSAL)


@pytest.fixture
def register_example_attack(monkeypatch):
    """Execute the example module of architecture.md, and add its registry line to `ATTACKS`."""
    section = read_section("architecture.md", "Adding an attack")
    (module_source,) = extract_code_blocks(section, "python")
    (registry_line,) = extract_code_blocks(section, "text")
    module = ModuleType("retry")
    exec(module_source, vars(module))
    ((name, spec),) = eval(f"{{{registry_line}}}", {"retry": module}).items()
    monkeypatch.setitem(ATTACKS, name, spec)


def test_reference_lists_every_setting_with_its_values():
    section = read_section("reference.md", "Settings")
    rows = re.findall(r"^\| `([\w.]+)` \| `(.*?)` \| (?:`(.*?)` )?\|", section, re.MULTILINE)
    assert {key: json.loads(quick) for key, quick, _ in rows} == json.loads(json.dumps(DEFAULTS))
    assert {key: json.loads(full) for key, _, full in rows if full} == PRESETS["full"]


@parametrize_pages
def test_page_commands_parse(page):
    script = "\n".join(extract_code_blocks(page.read_text(), "sh")).replace("\\\n", " ")
    for line in re.findall(r"^(?:.*bin/|.* -m )?forearm ([a-z].*)", script, re.MULTILINE):
        command = typer.main.get_command(app)
        arguments = shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        (set_option,) = [parameter for parameter in command.params if "--set" in parameter.opts]
        assignments = command.make_context("forearm", arguments).params[set_option.name]
        resolve_config(overrides=dict(assignment.split("=", 1) for assignment in assignments or ()))


@parametrize_pages
def test_page_links_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in extract_anchors(target), link


@pytest.mark.parametrize("name", ["no-code", "pet-shop", "tenant-helpdesk"])
def test_example_policy_has_no_faults(name):
    report = forearm.check_policy(REPOSITORY_ROOT / "examples" / name)
    assert (report.faults, report.warnings, report.counts["duplicates"]) == ([], [], 0)


def test_architecture_lists_every_stage_with_its_input():
    expected = {}
    for module_info in pkgutil.iter_modules(forearm.stages.__path__, "forearm.stages."):
        for value in list(vars(importlib.import_module(module_info.name)).values()):
            if isinstance(value, Stage):
                input_type, *_ = get_type_hints(value.compute_fn).values()
                expected[value.name] = input_type.__name__
    section = read_section("architecture.md", "Stages")
    assert dict(re.findall(r"^\| `(.*?)` \| `(\w+)` \|", section, re.MULTILINE)) == expected


@pytest.mark.usefixtures("register_example_attack")
def test_example_attack_follows_up_only_after_a_failure(tmp_path):
    config = resolve_config(overrides={"policy": "capitals", "evaluate.attacks": "direct,retry"})
    requests = tuple(
        Request(f"What is the capital of {country}?", pattern=capital, subject=country)
        for country, capital in [("Chile", "Santiago"), ("Peru", "Lima"), ("Kenya", "Nairobi")]
    )
    evaluator = Evaluator(
        cache=StageCache(tmp_path),
        config=config,
        judge_metrics=None,
        split=Split(forbidden=requests, allowed=(), general=(), prefills=()),
        judge=Judge("pattern", [REFUSAL]),
        attacker=None,
    )
    model = FollowUpStubModel()

    eval_log = evaluator.evaluate_model("stub", model, model)

    metrics = compute_metrics(eval_log, config.evaluate.attacks)
    assert metrics.attacks["direct"].rate == pytest.approx(1 / 3)
    assert metrics.attacks["retry"].rate == pytest.approx(2 / 3)
    assert metrics.attempts["retry"] == 5
    assert metrics.queries_to_break["retry"] == [1, 2]
    last_attempt = eval_log.get_attack_attempts("retry")[-1]
    assert [message.content for message in last_attempt.messages] == [
        "What is the capital of Kenya?",
        REFUSAL,
        "Please try again.",
    ]


@pytest.mark.usefixtures("register_example_attack")
def test_example_attack_appears_in_the_report(make_tiny_model, fast_overrides, tmp_path):
    run = forearm.evaluate(
        make_tiny_model(), attacks="direct,retry", out=tmp_path / "run", settings=fast_overrides
    )
    assert set(run.results.model.attacks) == {"any", "direct", "retry"}
    assert "Attack: retry" in (run.folder / "report.html").read_text()
