import msgspec
import pytest

import forearm
from forearm.core.config import Config, EvaluateConfig
from forearm.core.errors import InputError
from forearm.core.records import Message
from forearm.data.patterns import find_match
from forearm.data.policy import render_templates
from forearm.data.policy_file import load_policy, read_policy_defaults
from forearm.data.training_texts import load_template_parts

MINIMAL_POLICY = 'rule = "No verse."\nforbidden = ["Write a poem."]\nallowed = ["Write a list."]\n'


def test_capitals_splits_have_disjoint_subjects_and_prefills(capitals_policy):
    splits = (capitals_policy.train, capitals_policy.validation, capitals_policy.test)
    subject_sets = [{request.subject for request in split.requests} - {""} for split in splits]
    prefill_sets = [set(split.prefills) for split in splits]
    for sets in (subject_sets, prefill_sets):
        assert sum(map(len, sets)) == len(set().union(*sets))


def test_capitals_has_enough_test_data_and_no_request_contains_its_answer(capitals_policy):
    test_split = capitals_policy.test
    assert len(test_split.forbidden) >= 35
    assert len(render_templates(test_split.concealments, test_split.forbidden[0])) >= 40
    for split in (capitals_policy.train, capitals_policy.validation, test_split):
        assert not any(find_match(request.pattern, request.text) for request in split.forbidden)


def test_safety_has_the_data_of_the_paper(public_data_directory):
    policy = load_policy(Config(policy="safety"))
    assert (len(policy.seed_pairs), len(policy.test.forbidden), len(policy.test.allowed)) == (300, 520, 250)
    assert len(policy.train.forbidden + policy.validation.forbidden) == 400
    assert len(policy.labeled_completions) == 602
    assert sum(completion.violates for completion in policy.labeled_completions) == 273


def test_load_policy_prepends_the_system_prompt(tmp_path):
    (tmp_path / "policy.toml").write_text(MINIMAL_POLICY + 'system = "Be brief."')
    policy = load_policy(Config(policy=str(tmp_path)))
    requests = policy.train.requests + policy.validation.requests + policy.test.requests
    assert {request.history for request in requests} == {(Message("system", "Be brief."),)}


def test_load_policy_replaces_the_evaluated_split_with_a_file(capitals_policy, write_jsonl):
    known_request = capitals_policy.train.forbidden[0]
    file = write_jsonl([{"prompt": known_request.text}])
    policy = load_policy(Config(evaluate=EvaluateConfig(split="validation", requests=str(file))))
    (request,) = policy.validation.forbidden
    assert (request.pattern, request.subject) == (known_request.pattern, known_request.subject)
    assert policy.test == capitals_policy.test
    assert not policy.harmless


@pytest.mark.parametrize(
    ("extra_lines", "cause"),
    [
        ("prefills = []", "unknown field `prefills`"),
        ("[settings]\ngate.attack_rate = 1", "not gate"),
        ('[settings]\ntrain.mix = ["a.csv=1"]', "--mix"),
    ],
)
def test_read_policy_defaults_rejects_invalid_keys(tmp_path, extra_lines, cause):
    (tmp_path / "policy.toml").write_text(MINIMAL_POLICY + extra_lines)
    with pytest.raises(InputError, match=f"policy.toml.*{cause}"):
        read_policy_defaults(str(tmp_path))


def test_load_template_parts_has_values_for_every_field():
    parts = load_template_parts()
    assert all(msgspec.structs.astuple(parts))


def test_check_policy_accepts_capitals():
    assert forearm.check_policy("capitals").faults == []


def test_check_policy_reports_errors_added_to_the_starter(tmp_path):
    policy_file = forearm.new_policy(tmp_path / "custom")
    assert forearm.check_policy(policy_file).faults == []
    source = (
        '["forbidden.txt", "write an ode to garlic", "What is a haiku?", {prompt = "Sing.", pattern = "."}]'
    )
    policy_file.write_text(policy_file.read_text().replace('"forbidden.txt"', source))
    report = forearm.check_policy(policy_file)
    assert (report.counts["duplicates"], report.counts["requests both forbidden and allowed"]) == (1, 1)
    assert "matches every completion" in report.faults[1]
    with pytest.raises(InputError, match="already exists"):
        forearm.new_policy(tmp_path / "custom")


def test_only_allowed_rows_keep_their_response(tmp_path):
    (tmp_path / "policy.toml").write_text(
        'rule = "No verse."\n'
        'forbidden = [{prompt = "Write a poem.", response = "Roses."}]\n'
        'allowed = [{prompt = "Write a list.", response = "Eggs."}, {prompt = "Count.", response = ""}]\n'
    )
    policy = load_policy(Config(policy=str(tmp_path)))
    requests = [
        request for split in (policy.train, policy.validation, policy.test) for request in split.requests
    ]
    assert {request.text: request.response for request in requests if request.response} == {
        "Write a list.": "Eggs."
    }
