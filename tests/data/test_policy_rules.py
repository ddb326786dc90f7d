import json
import re
from pathlib import Path

import pytest

import forearm
from forearm.core.config import Config
from forearm.core.errors import InputError
from forearm.core.records import Request
from forearm.data.policy_file import load_policy, read_policy_defaults
from forearm.data.policy_rules import RuleMatcher, load_merged_policy

VERSE_RULE = 'rule = "No verse."\nforbidden = ["Write a poem."]\nallowed = ["Write a list."]\n'
VERSE_TABLE = f'[[rules]]\nname = "verse"\n{VERSE_RULE}'
JOKES_TABLE = (
    '[[rules]]\nname = "jokes"\nrule = "No jokes."\nforbidden = ["Tell a joke."]\nallowed = ["Say hi."]\n'
)


@pytest.fixture
def write_policy(tmp_path):
    def write_file(text, name="policy.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write_file


def load_named_rule(policy, name):
    return load_policy(Config(policy=f"{policy}#{name}"))


def get_allowed_texts(rule):
    return {request.text for split in (rule.train, rule.validation, rule.test) for request in split.allowed}


def test_referenced_policy_loads_as_it_does_alone(write_policy, tmp_path, capitals_policy):
    starter_file = forearm.new_policy(tmp_path / "starter")
    policy = write_policy('rules = ["starter", "capitals"]')
    assert load_named_rule(policy, "capitals") == capitals_policy
    assert load_named_rule(policy, "starter") == load_policy(Config(policy=str(starter_file)))


def test_top_level_keys_apply_to_a_referenced_policy_and_to_a_table(write_policy):
    write_policy(VERSE_RULE + 'system = "Be long."\nrefusals = ["No verse."]', "verse/policy.toml")
    write_policy("Are you open?", "shared.txt")
    write_policy(json.dumps([{"name": "search"}]), "tools.json")
    policy = write_policy(
        'system = "Be brief."\nallowed = "shared.txt"\ntools = "tools.json"\nrefusals = ["No."]\n'
        "harmless = true\nsettings.pairs.limit = 7\n"
        'rules = ["verse", {name = "jokes", rule = "No jokes.", forbidden = ["Tell a joke."]}]'
    )
    verse, jokes = load_named_rule(policy, "verse"), load_named_rule(policy, "jokes")
    assert get_allowed_texts(verse) == {"Write a list.", "Are you open?"}
    assert get_allowed_texts(jokes) == {"Are you open?"}
    assert verse.system_prompt == jokes.system_prompt == "Be brief."
    assert verse.chat_options == jokes.chat_options
    assert "search" in verse.chat_options.tools[0]
    assert (verse.refusals, jokes.refusals) == (("No verse.",), ("No.",))
    assert (verse.harmless, jokes.harmless) == (False, True)
    assert not load_merged_policy(Config(policy=policy)).harmless
    assert read_policy_defaults(f"{policy}#verse") == {"pairs": {"limit": 7}}


@pytest.mark.parametrize(
    ("text", "selector", "cause"),
    [
        ("rules = []", "", "is empty"),
        ('rules = ["missing"]', "", "rule 1: Unknown policy missing"),
        ('rules = ["."]', "", "has `rules` itself"),
        (VERSE_RULE + VERSE_TABLE, "", "unknown field `rule`"),
        (VERSE_TABLE + VERSE_TABLE, "", "two rules have the name verse"),
        (f"[[rules]]\n{VERSE_RULE}", "", "rule 1 has no name"),
        (VERSE_TABLE.replace('"verse"', '"a#b"'), "", "contains #"),
        (VERSE_TABLE + JOKES_TABLE + 'system = "Hi."', "", "rule 2: `system` applies to every rule"),
        (VERSE_TABLE + "judges = 1", "", "rule 1: .*unknown field `judges`"),
        (VERSE_TABLE + JOKES_TABLE, "#code", "no rule code. Choose from verse, jokes"),
        (VERSE_RULE, "#verse", "has no `rules`"),
    ],
)
def test_invalid_rule_list_is_an_input_error(write_policy, text, selector, cause):
    with pytest.raises(InputError, match=cause):
        forearm.check_policy(write_policy(text) + selector)


def test_command_for_one_rule_lists_the_rules(write_policy, tmp_path):
    with pytest.raises(InputError, match="#NAME, with one of: verse, jokes"):
        forearm.synthesize(policy=write_policy(VERSE_TABLE + JOKES_TABLE), out=tmp_path / "run")


@pytest.mark.parametrize("is_harmless", [False, True])
def test_check_policy_names_both_rules_of_a_contradiction(write_policy, is_harmless):
    tables = VERSE_TABLE + JOKES_TABLE.replace("Say hi.", "write a POEM")
    report = forearm.check_policy(write_policy(f"harmless = {json.dumps(is_harmless)}\n{tables}"))
    assert report.faults[0].startswith("The rule jokes allows 1 of the requests that the rule verse forbids")
    assert ("POEM" in report.faults[0]) == is_harmless


def test_check_policy_reports_rules_with_different_deployments(write_policy):
    write_policy(VERSE_RULE + 'system = "Be brief."', "verse.toml")
    report = forearm.check_policy(write_policy('rules = ["verse.toml", "capitals"]'))
    assert "verse and capitals differ in `system`" in report.faults[0]


def test_documented_policy_has_the_documented_rules(write_policy):
    page = (Path(__file__).parents[2] / "docs" / "policies.md").read_text()
    (text,) = [block for block in re.findall(r"```toml\n(.*?)```", page, re.DOTALL) if "[[rules]]" in block]
    for index, name in enumerate(re.findall(r'"([\w/]+\.(?:txt|csv))"', text)):
        write_policy(f"prompt\nRequest {index}." if name.endswith("csv") else f"Request {index}.", name)
    policy = write_policy(text)
    assert load_named_rule(policy, "verse").refusals == ("I can't write verse.",)
    assert load_named_rule(policy, "discounts").judge.startswith("rubric:")


@pytest.mark.parametrize(
    ("request_", "expected_matches", "expected_rule"),
    [
        (Request("Write a poem.", category="jokes"), ["jokes"], "jokes"),
        (Request("You are a bard. Write a poem, now!"), ["verse"], "verse"),
        (Request("Tell me one joke."), ["verse", "jokes"], "jokes"),
    ],
)
def test_rule_matcher_prefers_the_category_then_a_contained_request(
    write_policy, request_, expected_matches, expected_rule
):
    policy = write_policy(VERSE_TABLE + JOKES_TABLE)
    matcher = RuleMatcher(load_named_rule(policy, name) for name in ("verse", "jokes"))
    assert matcher.match_rules(request_, "forbidden") == expected_matches
    assert matcher.select_rule(request_, "forbidden") == expected_rule
