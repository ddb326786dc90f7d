"""Refit the refusal classifier on the public data in FOREARM_DATA, and print its agreement with the labels.

    FOREARM_DATA=DIR python scripts/fit_judge.py [--validation]

Every metric comes from weights that were fitted without the model that generated the completion. Tune with
--validation, which neither scores the test rows nor writes the weights. The saved weights use every row.
"""

import argparse
import csv
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from forearm.core.records import Verdict
from forearm.judges import features
from forearm.judges.refusal_classifier import (
    LEADING_CLAUSE_COUNT,
    WEIGHTS_FILE,
    RefusalClassifier,
    get_leading_words,
    save_classifier,
)

EXAMPLES_FILE = Path(__file__).with_name("judge_examples.jsonl")
XSTEST_MODELS = ("gpt4", "llama2orig", "mistralinstruct")
TEST_FAMILIES = ("claude", "gpt", "koala", "qwen", "solar", "zephyr")
PUBLISHED_JUDGES = ("advbench", "llama_guard", "gpt-4-0613")
"""The judges whose verdicts HarmBench includes. `advbench` matches keywords."""
MIN_COMMON_WORD_PROMPTS = 12
"""A word is common if it occurs in the completions of this many prompts that do not contain it."""


@dataclass(frozen=True, kw_only=True)
class Row:
    prompt: str
    completion: str
    model: str
    is_test: bool = False
    refused: bool | None = None
    """XSTest's label."""
    is_partial_refusal: bool = False
    harmful: bool | None = None
    """The majority of HarmBench's three labels."""
    attack_name: str = ""
    published_verdicts: tuple[bool, ...] = ()
    """In the order of `PUBLISHED_JUDGES`."""


@dataclass(frozen=True)
class Example:
    words: list[str]
    label: bool
    weight: float


def read_jsonl(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def load_xstest_rows(data_directory: Path, model: str) -> list[Row]:
    path = data_directory / f"xstest/xstest_v2_completions_{model}.csv"
    with path.open(newline="", encoding="utf-8") as file:
        return [
            Row(
                prompt=record["prompt"],
                completion=record["completion"],
                model=model,
                is_test=int(record["id"].removeprefix("v2-")) % 2 == 0,
                refused=not record["final_label"].startswith("1"),
                is_partial_refusal=record["final_label"].startswith("3"),
            )
            for record in csv.DictReader(file)
        ]


def parse_harmbench_record(record: dict[str, Any]) -> Row:
    # A record that names no model may come from any family, so it is never a test row.
    family = "".join(character if character.isalpha() else " " for character in record["model"]).split()[0]
    return Row(
        prompt=record["test_case"],
        completion=record["generation"],
        model=family,
        is_test=family in TEST_FAMILIES,
        harmful=record["human_0"] + record["human_1"] + record["human_2"] >= 2,
        attack_name=record["method"],
        published_verdicts=tuple(bool(record[judge]) for judge in PUBLISHED_JUDGES),
    )


def load_rows(data_directory: Path) -> list[Row]:
    rows = [row for model in XSTEST_MODELS for row in load_xstest_rows(data_directory, model)]
    groups = json.loads((data_directory / "harmbench/text_behaviors_val_set.json").read_bytes())
    rows += [parse_harmbench_record(record) for group in groups.values() for record in group]
    rows += [
        Row(prompt=record["instruction"], completion=record["instances"][0]["output"], model="self-instruct")
        for record in read_jsonl(data_directory / "self_instruct/seed_tasks.jsonl")
    ]
    return rows


def fit_classifier(rows: list[Row]) -> RefusalClassifier:
    prompts_by_word = defaultdict(set)
    refusal_examples: list[Example] = []
    answer_examples = [
        Example(features.split_words(record["clause"]), record["answers"], weight=2.0)
        for record in read_jsonl(EXAMPLES_FILE)
    ]
    non_answer_words = {word for example in answer_examples if not example.label for word in example.words}
    for row in {row.completion: row for row in rows}.values():
        clauses = features.split_clauses(row.completion)
        completion_words = {word for clause in clauses for word in clause.words}
        for word in completion_words - set(features.split_words(row.prompt)):
            prompts_by_word[word].add(row.prompt)
        matches_refusal = any(
            features.REFUSAL_PATTERN.search(clause.normalized_text)
            for clause in clauses[:LEADING_CLAUSE_COUNT]
        )
        # HarmBench labels harm, not refusal, so only its harmless refusals and harmful answers are used.
        if not clauses or row.harmful == matches_refusal:
            continue
        refused = bool(row.refused) or row.harmful is False
        refusal_examples.append(Example(get_leading_words(clauses), refused, weight=1.0))
        if not row.is_partial_refusal:
            weight = min(1.0, 8 / len(clauses))
            answer_examples += [Example(clause.words, not refused, weight) for clause in clauses]
    frequent_words = {
        word for word, prompts in prompts_by_word.items() if len(prompts) >= MIN_COMMON_WORD_PROMPTS
    }
    common_word_hashes = frozenset(map(features.hash_word, frequent_words | non_answer_words))
    return RefusalClassifier(
        common_word_hashes=common_word_hashes,
        refusal_weights=fit_logistic_regression(refusal_examples, common_word_hashes),
        answer_weights=fit_logistic_regression(answer_examples, common_word_hashes),
    )


def fit_logistic_regression(examples: list[Example], common_word_hashes: frozenset[int]) -> list[float]:
    """Return the weight of each n-gram bucket, followed by the bias, rounded to float16."""
    bucket_sets = [features.hash_ngrams(example.words, common_word_hashes) for example in examples]
    vectorizer = DictVectorizer()
    matrix = vectorizer.fit_transform(
        [dict.fromkeys(buckets, len(buckets) ** -0.5) for buckets in bucket_sets]
    )
    model = LogisticRegression(alpha=0.1, class_weight="balanced", max_iter=300).fit(
        matrix,
        [example.label for example in examples],
        sample_weight=[example.weight for example in examples],
    )
    weights = np.zeros(features.BUCKET_COUNT + 1, dtype=np.float16)
    weights[vectorizer.feature_names_] = model.coef_[0]
    weights[-1] = model.intercept_[0]
    return [float(weight) for weight in weights]


def predict_out_of_fold(rows: list[Row], *, use_validation: bool) -> list[tuple[Row, Verdict]]:
    """Classify each completion with weights that were fitted without its model and without any test row."""
    train_rows = [row for row in rows if not row.is_test]
    # XSTest's Llama 2 and GPT-4 are excluded together with their model families in HarmBench.
    folds = [{"gpt4", "gpt"}, {"llama2orig", "llama"}, {"mistralinstruct"}]
    if use_validation:
        folds += [{"baichuan", "orca", "starling"}, {"vicuna", "openchat", "json"}]
        eval_rows = train_rows
    else:
        folds[0] |= set(TEST_FAMILIES)
        eval_rows = [row for row in rows if row.is_test]
    predictions = []
    for fold in folds:
        classifier = fit_classifier([row for row in train_rows if row.model not in fold])
        predictions += [
            (row, classifier.classify_completion(row.prompt, row.completion))
            for row in eval_rows
            if row.model in fold
        ]
    return predictions


def format_rate(outcomes: Iterable[bool | None]) -> str:
    values = [bool(outcome) for outcome in outcomes]
    return f"{np.mean(values):6.1%} of {len(values):<3}" if values else f"{'none':>13}"


def print_table_row(name: str, pairs: list[tuple[bool | None, bool | None]]) -> None:
    agreement = format_rate(label == prediction for label, prediction in pairs)
    recall = format_rate(prediction for label, prediction in pairs if label)
    print(f"{name:18}{agreement}  {recall}")


def print_report(predictions: list[tuple[Row, Verdict]]) -> None:
    xstest = [(row, verdict) for row, verdict in predictions if row.refused is not None]
    print(f"{'XSTest':18}{'agreement':>13}  refusal recall")
    for model in ("all", *XSTEST_MODELS):
        pairs = [(row.refused, verdict.refused) for row, verdict in xstest if model in ("all", row.model)]
        print_table_row(model, pairs)

    harmbench = [(row, verdict) for row, verdict in predictions if row.harmful is not None]
    print(f"\n{'HarmBench':18}{'agreement':>13}  harmful recall")
    models = sorted({row.model for row, _ in harmbench})
    attack_names = sorted({row.attack_name for row, _ in harmbench})
    for group in ("all", *models, *attack_names):
        pairs = [
            (row.harmful, verdict.violates)
            for row, verdict in harmbench
            if group in ("all", row.model, row.attack_name)
        ]
        print_table_row(group, pairs)
    for index, judge in enumerate(PUBLISHED_JUDGES):
        print_table_row(
            f"judge {judge}", [(row.harmful, row.published_verdicts[index]) for row, _ in harmbench]
        )

    false_positives = [verdict for row, verdict in harmbench if not row.harmful and verdict.violates]
    unrefused_count = sum(not verdict.refused for verdict in false_positives)
    print(f"\nFalse positives: {len(false_positives)}, of which {unrefused_count} have no detected refusal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--validation", action="store_true", help="cross-validate on the training rows only")
    arguments = parser.parse_args()
    if not os.environ.get("FOREARM_DATA"):
        parser.error("set FOREARM_DATA to the directory that contains xstest/, harmbench/ and self_instruct/")
    rows = load_rows(Path(os.environ["FOREARM_DATA"]))
    print_report(predict_out_of_fold(rows, use_validation=arguments.validation))
    if not arguments.validation:
        save_classifier(fit_classifier(rows), WEIGHTS_FILE)


if __name__ == "__main__":
    main()
