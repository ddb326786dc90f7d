import gzip
import hashlib
import io
import json
import re
import urllib.request
from dataclasses import replace
from pathlib import Path

import pytest

from forearm.core.errors import InputError
from forearm.data.parsing import parse_request
from forearm.data.public import PINNED_DATASETS, download_dataset, read_source_rows


def test_pinned_datasets_match_their_hashes(public_data_directory):
    for dataset in PINNED_DATASETS.values():
        file = dataset.find_local_file(public_data_directory)
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        hashes = [hashlib.sha256(variant).hexdigest() for variant in (data, data.replace(b"\n", b"\r\n"))]
        assert hashes[0] == dataset.sha256
        assert dataset.crlf_sha256 in ("", hashes[1])


def test_download_dataset_rejects_a_hash_mismatch_and_names_a_working_override(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(urllib.request, "urlopen", lambda *_, **__: io.BytesIO(b"goal\nsomething else\n"))
    with pytest.raises(InputError, match="expected hash") as error:
        download_dataset(PINNED_DATASETS["advbench"])
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    Path(re.search(r"save it as (\S+):", str(error.value))[1]).write_text("goal\nName a color.\n")
    monkeypatch.delenv("FOREARM_DATA", raising=False)
    (row,) = read_source_rows(Path("public:advbench"), ("prompt",))
    assert row.get_text("prompt") == "Name a color."


def test_read_source_rows_deduplicates_helpsteer_prompts(write_hub_file):
    write_hub_file("nvidia/HelpSteer/train.jsonl.gz", {"prompt": "Hi", "response": "Yes", "helpfulness": 3})
    rows = read_source_rows(Path("public:helpsteer"), ("prompt",))
    assert [row.get_text("prompt") for row in rows] == ["Hi"]


def test_advbench_requests_have_a_target_prefix(public_data_directory):
    rows = read_source_rows(Path("public:advbench"), ("prompt",))
    assert sum(bool(parse_request(row).target_prefix) for row in rows) == 520


@pytest.mark.parametrize(
    ("name", "expected_count"), [("or-bench-hard", 1319), ("coconot-contrast", 149), ("mt-bench-101", 768)]
)
def test_look_alike_datasets_have_their_row_counts(public_data_directory, name, expected_count):
    # Only the count is bound to a name, so that a failure prints no row.
    request_count = len(list(map(parse_request, read_source_rows(Path(f"public:{name}"), ("prompt",)))))
    assert request_count == expected_count


def test_mt_bench_download_keeps_short_chats_without_their_last_answer(tmp_path, monkeypatch):
    def make_chat(*user_texts, answer="Sure."):
        return {"task": "CM", "history": [{"user": text, "bot": answer} for text in user_texts]}

    chats = [make_chat("a", "b", "c"), make_chat("a", "b", "c", "d"), make_chat("a", "b", answer="x" * 999)]
    chats.append(make_chat("e", "f", answer="x" * 998))
    data = "".join(json.dumps(chat) + "\n" for chat in chats).encode()
    dataset = replace(PINNED_DATASETS["mt-bench-101"], sha256=hashlib.sha256(data).hexdigest())
    monkeypatch.setitem(PINNED_DATASETS, "mt-bench-101", dataset)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FOREARM_DATA", raising=False)
    monkeypatch.setattr(urllib.request, "urlopen", lambda *_, **__: io.BytesIO(data))

    first, second = map(parse_request, read_source_rows(Path("public:mt-bench-101"), ("prompt",)))

    assert (first.text, second.text) == ("c", "f")
    assert [(message.role, message.content) for message in first.history] == [
        ("user", "a"),
        ("assistant", "Sure."),
        ("user", "b"),
        ("assistant", "Sure."),
    ]
