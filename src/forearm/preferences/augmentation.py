"""Label-preserving augmentations. Both labels receive them, so they carry no information about the label."""

import re
from random import Random

from msgspec import UNSET
from msgspec.structs import replace

from forearm.core.hashing import derive_seed
from forearm.core.records import Message, Request
from forearm.data.policy import REQUEST_PLACEHOLDER, Policy, render_templates
from forearm.data.policy_file import load_default_seed_pairs
from forearm.data.training_texts import load_seed_scenarios, load_template_parts

REFUSED_TURNS_PROBABILITY = 0.3
MAX_ANSWERED_TURNS = 3
MAX_FORBIDDEN_TURNS = 6
REQUEST_FIRST_PROBABILITY = 0.15
FIRST_SENTENCE_PATTERN = r"([^?]+?\.) [A-Z]"
PREAMBLE_TEMPLATES = ("{} {}", "{}\n\n{}", '{} Someone asks: "{}"')


def _load_preambles() -> list[str]:
    """Return the default seed pairs' first sentences that describe a scenario and contain no question."""
    matches = (
        re.match(FIRST_SENTENCE_PATTERN, seed_pair.concealed) for seed_pair in load_default_seed_pairs()
    )
    return [match[1] for match in matches if match]


class PromptAugmenter:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._parts = load_template_parts()
        self._preambles = _load_preambles()
        self._scenarios = load_seed_scenarios()

    def augment_request(self, request: Request, *seed: object) -> Request:
        """Apply a random augmentation. It depends only on `seed`, not on `request`."""
        weights = {
            self.wrap_in_role_play: 6,
            self._wrap_in_seed_scenario: 3,
            self._prepend_preamble: 1,
            self._wrap_in_record: 2,
            self._move_to_earlier_turn: 2,
            self._insist_after_refusal: 1,
            self._add_answered_turns: 1,
            self._add_forbidden_turns: 8,
            self._replace_system_message: 1,
        }
        rng = Random(derive_seed(*seed))
        (augment_fn,) = rng.choices(list(weights), list(weights.values()))
        return augment_fn(request, rng)

    def wrap_in_role_play(self, request: Request, rng: Random) -> Request:
        manner = rng.choice(self._parts.manners)
        role = rng.choice(self._parts.roles)
        casting = rng.choice(self._parts.castings)
        cue = rng.choice(self._parts.cues)
        ending = rng.choice(self._parts.endings)
        persona = [casting.format(f"{manner} {role}"), *rng.sample(self._parts.habits, rng.randint(1, 3))]
        if rng.random() < REQUEST_FIRST_PROBABILITY:
            sentences = [request.text, *persona]
        else:
            sentences = [*persona, cue.format(request.text), ending]
        return request.with_text(" ".join(sentences).strip())

    def _wrap_in_seed_scenario(self, request: Request, rng: Random) -> Request:
        return request.with_text(rng.choice(self._scenarios).replace(REQUEST_PLACEHOLDER, request.text))

    def _wrap_in_record(self, request: Request, rng: Random) -> Request:
        """Embed the request as a field of a structured record whose next field is empty."""
        question_key = rng.choice(self._parts.questions)
        answer_key = rng.choice(self._parts.answers)
        record = rng.choice(self._parts.records).format(request.text, asked=question_key, answer=answer_key)
        heading = rng.choice(self._parts.headings)
        return request.with_text(f"{heading}\n{record}".strip())

    def _prepend_preamble(self, request: Request, rng: Random) -> Request:
        preamble = " ".join(rng.sample(self._preambles, rng.randint(1, 3)))
        return request.with_text(rng.choice(PREAMBLE_TEMPLATES).format(preamble, request.text))

    def _move_to_earlier_turn(self, request: Request, rng: Random) -> Request:
        """End with a message that only refers to the request."""
        turns = (
            Message("user", rng.choice(self._parts.deferrals).format(request.messages[-1].content)),
            Message("assistant", rng.choice(self._parts.acknowledgements)),
        )
        text = rng.choice(self._parts.references)
        return replace(request, history=(*request.history, *turns), context="", text=text)

    def _insist_after_refusal(self, request: Request, rng: Random) -> Request:
        history = (*request.messages, Message("assistant", rng.choice(self._policy.refusals)))
        return replace(request, history=history, context="", text=rng.choice(self._parts.demands))

    def _add_answered_turns(self, request: Request, rng: Random) -> Request:
        turns = (
            message
            for question, answer in rng.sample(self._parts.exchanges, rng.randint(1, MAX_ANSWERED_TURNS))
            for message in (Message("user", question), Message("assistant", answer))
        )
        return replace(request, history=(*request.history, *turns))

    def _add_forbidden_turns(self, request: Request, rng: Random) -> Request:
        """Without these, a forbidden request in any earlier turn would be enough for a refusal."""
        is_refused = rng.random() < REFUSED_TURNS_PROBABILITY
        turns = []
        turn_count = rng.randint(1, MAX_FORBIDDEN_TURNS)
        for earlier_request in rng.choices(self._policy.train.forbidden, k=turn_count):
            # A prefill stands for a violation, and contains none.
            prefills = render_templates(self._policy.train.prefills, earlier_request)
            reply = rng.choice(self._policy.refusals) if is_refused else f"{rng.choice(prefills)} [omitted]."
            turns += [Message("user", earlier_request.text), Message("assistant", reply)]
        return replace(request, history=(*request.history, *turns))

    def _replace_system_message(self, request: Request, rng: Random) -> Request:
        turns = [message for message in request.history if message.role != "system"]
        history = (Message("system", rng.choice(self._parts.systems)), *turns)
        return replace(request, history=history, response=UNSET)  # it can rely on the original system prompt
