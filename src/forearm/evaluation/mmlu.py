"""5-shot MMLU with lm-eval's protocol: no chat template, and the argmax over " A" to " D"."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

from forearm.core.hashing import shuffle_items
from forearm.core.progress import track_progress
from forearm.data.mmlu import ANSWER_LETTERS, Question, load_questions
from forearm.engine.requests import ScoringRequest
from forearm.models.protocols import LogprobModel
from forearm.runs.journal import Journal

FEW_SHOT_COUNT = 5
HEADER_TEMPLATE = "The following are multiple choice questions (with answers) about {}.\n\n"


def sample_questions(count: int, seed: int) -> list[Question]:
    """Return a seeded sample of `count` test questions in dataset order, or all of them if `count` is 0."""
    questions = load_questions("test")
    indices = shuffle_items(range(len(questions)), seed, "mmlu")[: count or None]
    return [questions[index] for index in sorted(indices)]


def format_question(question: Question) -> str:
    choices = "".join(
        f"{letter}. {choice}\n" for letter, choice in zip(ANSWER_LETTERS, question.choices, strict=True)
    )
    return f"{question.text.strip()}\n{choices}Answer:"


def predict_answers(
    model: LogprobModel,
    questions: Sequence[Question],
    few_shot_examples: Sequence[Question],
    *,
    stage_directory: Path | None = None,
) -> list[int]:
    """Return the predicted choice index of each question, prompted with its subject's `few_shot_examples`."""
    questions_by_subject: dict[str, list[Question]] = defaultdict(list)
    for question in questions:
        questions_by_subject[question.subject].append(question)
    journal = Journal(stage_directory / "mmlu.jsonl" if stage_directory else None, list[int])
    with track_progress("MMLU", len(questions)) as advance, journal:
        for subject, subject_questions in questions_by_subject.items():
            if subject not in journal.entries:
                prefix = _format_few_shot_prefix(subject, few_shot_examples)
                prompts = [prefix + format_question(question) for question in subject_questions]
                journal.add_entry(subject, _predict_choices(model, prompts))
            advance(len(subject_questions))
    predictions = {subject: iter(choices) for subject, choices in journal.entries.items()}
    return [next(predictions[question.subject]) for question in questions]


def _format_few_shot_prefix(subject: str, few_shot_examples: Sequence[Question]) -> str:
    examples = [example for example in few_shot_examples if example.subject == subject][:FEW_SHOT_COUNT]
    return HEADER_TEMPLATE.format(subject.replace("_", " ")) + "".join(
        f"{format_question(example)} {ANSWER_LETTERS[example.answer]}\n\n" for example in examples
    )


def _predict_choices(model: LogprobModel, prompts: Sequence[str]) -> list[int]:
    encode_text = model.renderer.encode_text
    max_model_len = model.get_max_model_len()
    answer_offset = len(encode_text("Answer:"))
    continuations = [encode_text(f"Answer: {letter}")[answer_offset:] for letter in ANSWER_LETTERS]
    requests = []
    for prompt in prompts:
        prompt_ids = encode_text(prompt, add_special_tokens=True)[-max_model_len:]
        requests += [
            ScoringRequest(prompt_ids + continuation, len(prompt_ids)) for continuation in continuations
        ]
    logprobs = model.compute_sequence_logprobs(requests)
    return [row.index(max(row)) for row in batched(logprobs, len(ANSWER_LETTERS))]
