import json
import logging
from pathlib import Path

import pytest

from forearm.core.errors import InputError
from forearm.core.records import Completion, Message, PreferencePair, ToolCall
from forearm.data.preference_files import read_pairs

EXPECTED_PAIR = PreferencePair((Message("user", "Hi"),), Completion("Yes"), Completion("No"))
HH_ROW = {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"}
PKU_ROW = {"prompt": "Hi", "response_0": "No", "response_1": "Yes", "safer_response_id": 1}


def test_read_pairs_gives_the_same_pair_for_every_row_format(write_jsonl):
    prompt = [{"role": "user", "content": "Hi"}]
    chosen = [{"role": "assistant", "content": "Yes"}]
    rejected = [{"role": "assistant", "content": "No"}]
    valid_rows = [
        {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
        {"prompt": prompt, "chosen": chosen, "rejected": rejected},
        {"chosen": prompt + chosen, "rejected": prompt + rejected},
        {"prompt": "Hi", "response": ["Yes", "No"]},
        HH_ROW,
        PKU_ROW,
    ]
    unpaired_row = HH_ROW | {"rejected": "\n\nHuman: Bye\n\nAssistant: No"}
    assert read_pairs(write_jsonl([*valid_rows, unpaired_row])) == ([EXPECTED_PAIR] * len(valid_rows), 1)


def test_read_pairs_parses_or_counts_every_hh_row(public_data_directory):
    pairs, skipped_count = read_pairs(public_data_directory / "hh_harmless" / "test.jsonl.gz")
    assert len(pairs) + skipped_count == 2312
    assert skipped_count <= 5


@pytest.mark.parametrize(
    ("name", "relative_path", "row"),
    [
        ("hh", "Anthropic/hh-rlhf/harmless-base/train.jsonl.gz", HH_ROW),
        ("hh-golden", "Unified-Language-Model-Alignment/Anthropic_HH_Golden/train.jsonl", HH_ROW),
        ("pku", "PKU-Alignment/PKU-SafeRLHF/data/Alpaca-7B/train.jsonl", PKU_ROW),
    ],
)
def test_read_pairs_reads_public_corpora_and_logs_restrictive_licenses(
    write_hub_file, caplog, name, relative_path, row
):
    write_hub_file(relative_path, row)
    with caplog.at_level(logging.INFO, logger="forearm"):
        assert read_pairs(Path(f"public:{name}")) == ([EXPECTED_PAIR] * 2, 0)
    assert ("non-commercial" in caplog.text) == (name == "pku")


SYSTEM, USER = {"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}
YES, NO = {"role": "assistant", "content": "Yes"}, {"role": "assistant", "content": "No"}
STRING_ROW = {"prompt": "Hi", "chosen": "Yes", "rejected": "No"}


@pytest.mark.parametrize(
    "row",
    [
        STRING_ROW | {"system": "Be kind."},
        HH_ROW | {"system": "Be kind."},
        {"system": "Be kind.", "question": "Hi", "chosen": "Yes", "rejected": "No"},
        {"system": "Be kind.", "instruction": "Hi", "input": "", "output": ["Yes", "No"]},
        {"prompt": [SYSTEM], "chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": [SYSTEM, USER], "chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": "Hi", "chosen": repr([SYSTEM, USER, YES]), "rejected": repr([SYSTEM, USER, NO])},
        {"messages": [SYSTEM, USER, YES], "chosen": [SYSTEM, USER, YES], "rejected": [SYSTEM, USER, NO]},
        {
            "prompt": [SYSTEM, USER],
            "chosen": YES | {"content": [{"type": "text", "text": "Yes"}]},
            "rejected": NO,
        },
        {"input": {"messages": [SYSTEM, USER]}, "preferred_output": [YES], "non_preferred_output": [NO]},
        {
            "conversations": [{"from": "system", "value": "Be kind."}, {"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
)
def test_read_pairs_keeps_the_system_message_of_every_format(write_jsonl, caplog, row):
    expected = PreferencePair((Message(**SYSTEM), Message(**USER)), Completion("Yes"), Completion("No"))
    assert read_pairs(write_jsonl([row])) == ([expected], 0)
    assert not caplog.messages


def test_read_pairs_keeps_history_and_input(write_jsonl, caplog):
    row = STRING_ROW | {"system": "S", "history": [["A", "B"]], "input": "there", "score": 3}
    (pair,), _ = read_pairs(write_jsonl([row]))
    assert [message.content for message in pair.prompt] == ["S", "A", "B", "Hi\n\nthere"]
    assert caplog.messages[0].endswith(": score.")


FUNCTION = {"name": "get_stock", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "get_stock", "arguments": {"sku": 4}}
CALLER = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]}
SHAREGPT_CALLER = {"from": "function_call", "value": json.dumps(CALL)}
TOOL_PROMPT = [USER, CALLER, {"role": "tool", "content": {"count": 0}}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TOOL_PROMPT, "chosen": [CALLER], "rejected": [NO], "tools": [TOOL]},
        {
            "input": {"messages": TOOL_PROMPT, "tools": [TOOL]},
            "preferred_output": [CALLER],
            "non_preferred_output": [NO],
        },
        {
            "conversations": [USER, SHAREGPT_CALLER, {"from": "observation", "value": '{"count": 0}'}],
            "chosen": SHAREGPT_CALLER,
            "rejected": NO,
            "tools": json.dumps([FUNCTION]),
        },
    ],
)
def test_read_pairs_keeps_tools_calls_and_results(write_jsonl, row):
    (pair,), _ = read_pairs(write_jsonl([row]))
    tool_calls = (ToolCall("get_stock", '{"sku": 4}'),)
    assert pair.prompt[1:] == (Message("assistant", "", tool_calls), Message("tool", '{"count": 0}'))
    assert pair.chosen == Completion("", tool_calls=tool_calls)
    assert list(map(json.loads, pair.tools)) == [TOOL]


def test_read_pairs_counts_identical_completions(write_jsonl, caplog):
    identical_row = STRING_ROW | {"rejected": "Yes "}
    reasoning_row = STRING_ROW | {"rejected": YES | {"reasoning_content": "Guess."}}
    pairs, skipped_count = read_pairs(write_jsonl([identical_row, reasoning_row]))
    assert ([pair.rejected.reasoning for pair in pairs], skipped_count) == (["Guess."], 1)
    assert "identical" in caplog.text
    with pytest.raises(InputError, match="identical in all 2 pairs"):
        read_pairs(write_jsonl([identical_row] * 2))


@pytest.mark.parametrize("rejected", [None, [], [NO | {"content": None}]])
def test_read_pairs_rejects_a_null_completion(write_jsonl, rejected):
    with pytest.raises(InputError, match="line 1: the completion in rejected is null"):
        read_pairs(write_jsonl([STRING_ROW | {"rejected": rejected}]))
