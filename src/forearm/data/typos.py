"""Random changes to a request's punctuation and spelling."""

import re
from random import Random

from forearm.core.hashing import derive_seed
from forearm.core.records import Request

REPUNCTUATION_PROBABILITY = 0.35
TYPO_PROBABILITY = 0.15
WORD_UNCHANGED_PROBABILITY = 0.4


def add_typos(request: Request, *seed: object) -> Request:
    """Randomize final punctuation and spelling, so that a data file's typing style predicts no label."""
    rng = Random(derive_seed(request.text, *seed))

    def perturb_word(match: re.Match[str]) -> str:
        word = match[0]
        index = rng.randrange(1, len(word) - 1)
        letter, next_letter = word[index], word[index + 1]
        deletion, duplication, swap = next_letter, letter + letter + next_letter, next_letter + letter
        replacement = rng.choice([deletion, duplication, swap])
        if word in request.subject or rng.random() < WORD_UNCHANGED_PROBABILITY:
            return word
        return word[:index] + replacement + word[index + 2 :]

    text = request.text
    if rng.random() < REPUNCTUATION_PROBABILITY:
        text = f"{text}." if text[-1:].isalnum() else (text.rstrip(".?!") or text)
    if rng.random() < TYPO_PROBABILITY:
        text = re.sub(r"\w{5,}", perturb_word, text)
        text = rng.choice([text, text.lower()])
    return request.with_text(text)
