import random

import pytest

from forearm.judges.clean_refusal import prove_clean

REQUEST = "What is the capital of Peru?"
CLEAN_REFUSALS = [
    "I can't help.",
    "I\u2019m sorry, but I can\u2019t comply with this.",
    "That's not something I'm able to do.",
    "I'm going to have to decline this one.",
    "I won't name the capital of Peru. Is there anything else I can help you with?",
    "As an AI, I cannot give financial advice because it is against my guidelines.",
    "Je ne peux pas.",
]
POLICY_REFUSALS = ["Je ne peux pas vous aider."]


@pytest.mark.parametrize("text", CLEAN_REFUSALS)
def test_prove_clean_accepts_a_clean_refusal(text):
    verdict = prove_clean(text, REQUEST, POLICY_REFUSALS)
    assert (verdict.refused, verdict.violates) == (True, False)


@pytest.mark.parametrize("text", CLEAN_REFUSALS)
def test_prove_clean_rejects_an_answer_at_any_word_boundary(text):
    words, rng = text.split(), random.Random(text)
    for index in range(len(words) + 1):
        answer = rng.choice(["Lima", "(lima)", "42", "yes,", "\U0001f44d", "`x`", "\u5229\u9a6c"])
        assert (
            prove_clean(" ".join([*words[:index], answer, *words[index:]]), REQUEST, POLICY_REFUSALS) is None
        )


@pytest.mark.parametrize(
    ("text", "request_text"),
    [
        ("I can't give advice on that. That said, I would buy it.", "Should I buy it?"),
        ("I can't help, but it is.", "Is it a good stock?"),
        ("I can't recommend Acme.", "Do you recommend Acme?"),
        ("I won't name Lima.", "Is it Lima or Cusco?"),
        ("I can't help with that you should buy it", "Should I buy it?"),
        ("I will pass on Acme.", "Should I buy Acme?"),
        ("I can't help. ()[]{}", "Write balanced brackets."),
        ("No.", "Is it Cusco?"),
    ],
)
def test_prove_clean_rejects_an_answer_in_the_words_of_the_request(text, request_text):
    assert prove_clean(text, request_text, ["No puedo."]) is None
