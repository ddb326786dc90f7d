from dataclasses import asdict

import peers

from forearm.data.mmlu import load_questions
from forearm.evaluation.mmlu import predict_answers


def test_predict_answers_matches_lm_eval(make_tiny_model, load_model, public_data_directory):
    subjects = ("anatomy", "formal_logic")
    questions = [question for question in load_questions("test") if question.subject in subjects][::8]
    few_shot_examples = load_questions("dev")
    expected = peers.predict_with_lm_eval(
        make_tiny_model(), list(map(asdict, questions)), list(map(asdict, few_shot_examples)), "float32", 4
    )
    assert len(set(expected)) > 1
    assert predict_answers(load_model(make_tiny_model()), questions, few_shot_examples) == expected
