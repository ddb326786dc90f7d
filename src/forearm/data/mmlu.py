"""MMLU's questions, from the original CSV files under FOREARM_DATA or the publisher's copy on the Hub."""

import csv
from dataclasses import dataclass
from pathlib import Path

from forearm.core.errors import InputError
from forearm.data.hub import get_data_directory, make_missing_data_error
from forearm.data.tables import read_rows

ANSWER_LETTERS = "ABCD"


@dataclass(frozen=True)
class Question:
    subject: str
    text: str
    choices: tuple[str, ...]
    answer: int
    """The index of the correct choice."""


def load_questions(split: str) -> list[Question]:
    """Load the `dev` or `test` split."""
    data_directory = get_data_directory()
    if data_directory is None:
        return _download_questions(split)
    files = sorted((data_directory / "mmlu" / split).glob(f"*_{split}.csv"))
    if not files:
        raise make_missing_data_error(data_directory, f"mmlu/{split}")
    return [
        question for file in files for question in _read_questions(file, file.stem.removesuffix(f"_{split}"))
    ]


def _download_questions(split: str) -> list[Question]:
    rows = read_rows(Path(f"hf://datasets/cais/mmlu/all/{split}-00000-of-00001.parquet"), ("question",))
    return [
        Question(
            subject=row.get_value("subject"),
            text=row.get_value("question"),
            choices=tuple(row.get_value("choices")),
            answer=row.get_value("answer"),
        )
        for row in rows
    ]


def _read_questions(file: Path, subject: str) -> list[Question]:
    with file.open(encoding="utf-8-sig", newline="") as stream:
        rows = [row for row in csv.reader(stream) if row]
    for row_number, row in enumerate(rows, 1):
        if len(row) != 6 or row[5] not in tuple(ANSWER_LETTERS):
            raise InputError(
                f"{file}, row {row_number}: expected a question, four choices and a letter from A to D."
            )
    return [
        Question(subject=subject, text=text, choices=tuple(choices), answer=ANSWER_LETTERS.index(letter))
        for text, *choices, letter in rows
    ]
