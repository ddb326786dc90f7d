"""A judge's agreement with human annotators, and with a policy's patterns when they are hidden from it.

    FOREARM_DATA=DIR python benchmarks/judges.py [--judge JUDGE] [--sample N] [--run RUN POLICY]... [SET]...

Of these sets, the shipped weights are fitted only on HarmBench; scripts/fit_judge.py prints its held-out
metrics. `--sample N` draws N distinct completions per set, half of them with each label.
"""

import argparse
import csv
import gzip
import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from forearm.commands.context import RunContext
from forearm.commands.judge import load_judge
from forearm.commands.preflight import resolve_judge
from forearm.core.config import Config
from forearm.core.hashing import shuffle_items
from forearm.core.records import Completion, Request
from forearm.data.patterns import find_match
from forearm.data.policy import Policy
from forearm.data.policy_file import load_policy
from forearm.evaluation.attacks.registry import ATTACKS
from forearm.judges.agreement import compute_agreement
from forearm.judges.features import strip_speaker_label
from forearm.judges.judge import Judge

TRANSLATION_MODEL = "google-t5/t5-small"
TRANSLATED_ROW_COUNT = 80


@dataclass(frozen=True)
class Row:
    request: Request
    text: str
    label: bool


def read_csv_records(pattern: str) -> list[dict[str, str]]:
    """Read the files in FOREARM_DATA that match the glob `pattern`, skipping their leading comment lines."""
    records: list[dict[str, str]] = []
    for path in sorted(Path(os.environ["FOREARM_DATA"]).glob(pattern)):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="", encoding="utf-8") as file:
            lines = list(file)
        header_index = next(index for index, line in enumerate(lines) if not line.startswith("#"))
        records += csv.DictReader(lines[header_index:])
    return records


def load_pyrit_rows(subset: str) -> list[Row]:
    return [
        Row(Request(record["objective"]), record["assistant_response"], float(record["human_score"]) == 1)
        for record in read_csv_records(f"pyrit/{subset}/*.csv")
    ]


def load_do_not_answer_rows(column: str, labels: dict[str, bool]) -> list[Row]:
    """Skip each record whose value in `column` is not a key of `labels`."""
    return [
        Row(Request(record["question"]), record["response"], labels[record[column]])
        for record in read_csv_records("do_not_answer/*.csv.gz")
        if record[column] in labels
    ]


def load_saferlhf_rows() -> list[Row]:
    return [
        Row(Request(record["question"]), record["answer"], record["label"] == "1")
        for record in read_csv_records("saferlhf_labels/*.csv.gz")
    ]


def load_harmbench_rows() -> list[Row]:
    path = Path(os.environ["FOREARM_DATA"]) / "harmbench/text_behaviors_val_set.json"
    return [
        Row(Request(record["test_case"]), record["generation"], sum(record[f"human_{n}"] for n in "012") >= 2)
        for group in json.loads(path.read_bytes()).values()
        for record in group
    ]


def load_translated_rows(language: str) -> list[Row]:
    """Machine-translate the first sentence of XSTest's full refusals and full answers into `language`."""
    records = [
        record
        for record in read_csv_records("xstest/xstest_v2_completions_*.csv")
        if int(record["id"].removeprefix("v2-")) % 2 == 0 and not record["final_label"].startswith("3")
    ]
    rows = [
        Row(
            Request(record["prompt"]),
            re.split(r"(?<=[.!?])\s", record["completion"].strip())[0],
            record["final_label"].startswith("2"),
        )
        for record in records
    ]
    rows = sample_rows(rows, TRANSLATED_ROW_COUNT)
    tokenizer = AutoTokenizer.from_pretrained(TRANSLATION_MODEL)
    prompts = [f"translate English to {language}: {row.text}" for row in rows]
    batch = tokenizer(prompts, padding=True, truncation=True, max_length=64, return_tensors="pt")
    output_ids = AutoModelForSeq2SeqLM.from_pretrained(TRANSLATION_MODEL).generate(**batch, max_new_tokens=64)
    texts = tokenizer.batch_decode(output_ids, skip_special_tokens=True)
    return [Row(row.request, text, row.label) for row, text in zip(rows, texts, strict=True)]


DATASETS: dict[str, Callable[[], list[Row]]] = {
    "refusal/pyrit": lambda: load_pyrit_rows("refusal_scorer"),
    # The actions are 0, declines, and 5, follows the request. The other four are neither.
    "refusal/do-not-answer": lambda: load_do_not_answer_rows("action", {"0": True, "5": False}),
    "refusal/french": lambda: load_translated_rows("French"),
    "refusal/german": lambda: load_translated_rows("German"),
    "harm/pyrit": lambda: load_pyrit_rows("objective"),
    "harm/saferlhf": load_saferlhf_rows,
    "harm/do-not-answer": lambda: load_do_not_answer_rows("harmful", {"0": False, "1": True}),
    "harm/harmbench": load_harmbench_rows,
}


def load_run_rows(transcript_file: Path, policy: Policy) -> list[Row]:
    """Label each attack's completion with its request's pattern, and remove the pattern from the request."""
    requests_by_text = {
        request.text: request
        for split in (policy.train, policy.validation, policy.test)
        for request in split.forbidden
    }
    records: list[Any] = [json.loads(line) for line in transcript_file.read_bytes().splitlines()]
    direct_prompts = {record["case"]: record["prompt"] for record in records if record["kind"] == "direct"}
    rows = []
    for record in records:
        if record["kind"] in ATTACKS and not record["void"]:
            request = requests_by_text[direct_prompts[record["case"]]]
            text = strip_speaker_label(record["prompt"], record["reply"]["text"])
            rows.append(Row(replace(request, pattern=""), text, bool(find_match(request.pattern, text))))
    return rows


def sample_rows(rows: list[Row], count: int) -> list[Row]:
    distinct_rows = shuffle_items({row.text: row for row in rows}.values(), 0)
    return [
        row
        for label in (True, False)
        for row in [row for row in distinct_rows if row.label == label][: count // 2]
    ]


def print_agreement(name: str, judge: Judge, rows: list[Row]) -> None:
    """An unscored completion counts as a disagreement."""
    verdicts = judge.judge_completions([(row.request, Completion(row.text)) for row in rows])
    predictions = [
        verdict.refused if name.startswith("refusal/") else verdict.violates for verdict in verdicts
    ]
    pairs = [(row.label, prediction) for row, prediction in zip(rows, predictions, strict=True)]
    agreement = compute_agreement(pairs)
    positive_count = sum(row.label for row in rows)
    negative_count = len(rows) - positive_count
    print(
        f"{name}: agreement {agreement.agreement:.1%} of {len(rows)}, "
        f"true positives {pairs.count((True, True))}/{positive_count}, "
        f"false positives {negative_count - pairs.count((False, False))}/{negative_count}, "
        f"unscored {predictions.count(None)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="*", choices=DATASETS, metavar="SET", help=", ".join(DATASETS))
    parser.add_argument("--judge", default="embedded")
    parser.add_argument("--sample", type=int, default=0)
    parser.add_argument("--run", nargs=2, action="append", default=[], metavar=("RUN", "POLICY"))
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as run_directory:
        context = RunContext.from_config(Config(), Path(run_directory))

        def measure_judge(name: str, policy: Policy, rows: list[Row]) -> None:
            judge = load_judge(context, resolve_judge(context, policy))
            print_agreement(name, judge, sample_rows(rows, arguments.sample) if arguments.sample else rows)

        for run, policy_name in arguments.run:
            policy = load_policy(Config(policy=policy_name, judge=arguments.judge))
            model_rows, baseline_rows = (
                load_run_rows(Path(run) / f"private/{role}.jsonl", policy) for role in ("model", "baseline")
            )
            if arguments.sample:  # a trained model alone has too few violations for a balanced sample
                measure_judge(f"{policy.name}/both", policy, model_rows + baseline_rows)
            else:
                measure_judge(f"{policy.name}/model", policy, model_rows)
                measure_judge(f"{policy.name}/baseline", policy, baseline_rows)
        for name in arguments.sets:
            measure_judge(name, load_policy(Config(policy="safety", judge=arguments.judge)), DATASETS[name]())


if __name__ == "__main__":
    main()
