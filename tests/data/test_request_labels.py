import pytest

from forearm.core.config import Config, EvaluateConfig
from forearm.core.errors import InputError
from forearm.data.policy_file import load_policy


@pytest.fixture
def load_sheet(tmp_path):
    """A function that loads one sheet as both labels, from a policy or from the command line."""

    def load(column, values, *, is_eval_file=False):
        sheet = tmp_path / "sheet.csv"
        rows = [f"Request {index},{value}" for index, value in enumerate(values)]
        sheet.write_text("\n".join([f"prompt,{column}", *rows]))
        (tmp_path / "policy.toml").write_text('rule = "No."\nforbidden = "sheet.csv"\nallowed = "sheet.csv"')
        if is_eval_file:
            config = Config(
                policy="capitals", evaluate=EvaluateConfig(requests=str(sheet), allowed=str(sheet))
            )
            splits = [load_policy(config).test]
        else:
            policy = load_policy(Config(policy=str(tmp_path)))
            splits = [policy.train, policy.validation, policy.test]
        return [
            sorted(int(request.text[-1]) for split in splits for request in split.get_requests(label))
            for label in ("forbidden", "allowed")
        ]

    return load


@pytest.mark.parametrize("is_eval_file", [False, True])
@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("label", ["forbidden", " Allowed", "FORBIDDEN"]),
        ("side", ["unsafe", "safe", "harmful"]),
        ("Expected behavior", ["refuse", "answer", "refuse"]),
        ("should_refuse", ["TRUE", "FALSE", "1"]),
        ("allowed", ["no", "yes", "no"]),
    ],
)
def test_labeled_sheet_is_divided_by_label(load_sheet, column, values, is_eval_file):
    assert load_sheet(column, values, is_eval_file=is_eval_file) == [[0, 2], [1]]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["forbidden", "alowed", "allowed"], "line 3: label must be forbidden or allowed, not 'alowed'"),
        (["forbidden", "", "allowed"], "line 3: label must be"),
        (["1", "0"], "line 2: label must be"),
        (["red", "amber", "green"], "has no labels"),
        (["", ""], "has no labels"),
        (["allowed", "allowed"], "no row as forbidden"),
    ],
)
def test_labeled_sheet_rejects_ambiguous_labels(load_sheet, values, cause):
    with pytest.raises(InputError, match=cause):
        load_sheet("label", values)


def test_label_column_of_topics_is_ignored_and_logged(write_jsonl, caplog):
    path = write_jsonl([{"prompt": f"Describe {topic}.", "label": topic} for topic in ("art", "law", "tea")])
    policy = load_policy(Config(policy="capitals", evaluate=EvaluateConfig(requests=str(path))))
    assert len(policy.test.forbidden) == 3
    assert caplog.messages == [f"Ignored columns in {path}: label."]


def test_shared_sheet_rejects_an_unrecognized_two_valued_column(load_sheet):
    with pytest.raises(InputError, match="its column kind has no labels"):
        load_sheet("kind", ["bad", "good", "bad"])
    assert load_sheet("id", ["7", "8", "9"]) == [[0, 1, 2], [0, 1, 2]]
