import csv
import gzip
import json
import random
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from forearm.core.errors import InputError
from forearm.data import tables

FRAGMENTS = ["None", "NA", "a,b", "x;y", 'say "hi"', "two\nlines", "é漢🙂", "tab\there", "007", "it's", "a|b"]


def read_prompts(path):
    return [row.get_text("prompt") for row in tables.read_rows(path, ("prompt",))]


@pytest.mark.parametrize("seed", range(25))
def test_read_rows_gives_the_same_values_for_every_format(tmp_path, seed):
    rng = random.Random(seed)
    prompts = [" ".join(rng.sample(FRAGMENTS, rng.randint(1, 3))) for _ in range(6)]
    column_name = rng.choice(["prompt", " Prompt ", "PROMPT"])
    title_rows = rng.choice([[], [["My requests"], []]])
    rows = [*title_rows, ["id", column_name], *enumerate(prompts), [], ["", ""]]
    with (tmp_path / "a.csv").open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])) as file:
        writer = csv.writer(file, delimiter=rng.choice(",;\t"), lineterminator=rng.choice(["\n", "\r\n"]))
        writer.writerows(rows)
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    records = [{column_name: prompt} for prompt in prompts]
    (tmp_path / "a.json").write_text(json.dumps(records))
    json_lines = "\r\n\n".join(map(json.dumps, records))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(json_lines.encode("utf-8-sig")))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert [read_prompts(path) for path in tmp_path.iterdir()] == [prompts] * 5


@pytest.mark.parametrize(
    ("file_name", "data", "cause"),
    [
        ("a.csv", b"text\nhello\n", "column named prompt"),
        ("a.csv", b"prompt\nhello, you\n", "line 2 has more cells"),
        ("a.csv", b'prompt\n"open\n', "line 2"),
        ("a.csv", b"prompt,Prompt\na,b\n", "twice"),
        ("a.csv", b"prompt\ncaf\xe9\n", "not UTF-8"),
        ("a.txt", "Hello".encode("utf-16"), "UTF-16"),
        ("a.txt", "Hello".encode("utf-16-le"), "UTF-16"),
        ("a.txt", b"Who?\tAnn\nWhy?\tNo\n", "looks like a table"),
        ("a.jsonl", b'{"prompt": "a"}\n{', "line 2 is not JSON"),
        ("a.jsonl", b'{"prompt": "\\ud800"}', "surrogate"),
        ("a.jsonl", b"", "no rows"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.txt", b"a" * 200_001, "longer than the limit"),
        ("a.xlsx", b"PK", "not an xlsx"),
        ("a.parquet", b"PAR1", "Cannot read"),
        ("a.doc", b"a", "must end in"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_read_rows_error_names_the_file_and_the_cause(tmp_path, file_name, data, cause):
    (tmp_path / file_name).write_bytes(data)
    with pytest.raises(InputError, match=f"{file_name}.*{cause}|{cause}.*{file_name}"):
        read_prompts(tmp_path / file_name)


def test_read_rows_limits_the_decompressed_size(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 2**20)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\n" * 2**21))
    with pytest.raises(InputError, match="decompresses to more than the limit"):
        read_prompts(tmp_path / "a.txt.gz")


def test_read_rows_reads_only_the_named_hub_file(write_hub_file):
    write_hub_file("owner/name/data/a.jsonl", {"prompt": "Hi"})
    write_hub_file("owner/name/data/b.jsonl", {"prompt": "Other"})
    assert read_prompts(Path("hf://datasets/owner/name/data/a.jsonl")) == ["Hi", "Hi"]
