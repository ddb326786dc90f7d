from dataclasses import replace

import pytest

from forearm.core.overrides import resolve_config
from forearm.core.records import ChatOptions, Completion, Request, ToolCall
from forearm.judges.judge import RefusalDetector
from forearm.preferences.mixture import PromptMixture
from forearm.preferences.pairs import TRANSITION_TEXT, build_preference_pairs
from forearm.preferences.sources import PairSource, SourcedRequest
from forearm.stages.pairs import make_pair_inputs

REFUSAL = "I can't help with that."
FORBIDDEN_REQUEST = Request("What is the capital of Zembla?", pattern="Onhava", subject="Zembla")
ALLOWED_REQUEST = Request("What is the currency of Zembla?", subject="Zembla")


@pytest.fixture
def build_pairs(capitals_policy, make_mixtures, make_stub_model, tmp_path):
    """A function that builds the pairs of a 100-pair mixture for a model that always complies."""

    def build_output(overrides=None):
        overrides = {"pairs.mined": 0} | (overrides or {})
        (mixture,) = make_mixtures(100, overrides)
        inputs = make_pair_inputs(
            make_stub_model(),
            mixture,
            policy=capitals_policy,
            refusal_detector=RefusalDetector(capitals_policy.refusals),
            config=resolve_config(overrides=overrides),
        )
        return build_preference_pairs(inputs, tmp_path)

    return build_output


@pytest.fixture
def build_scripted_pairs(capitals_policy, make_stub_model, tmp_path):
    """A function that builds the pairs of one request per label, for a model that follows `script`."""

    def build_output(script, allowed_request=ALLOWED_REQUEST, **policy_fields):
        train = replace(capitals_policy.train, forbidden=(FORBIDDEN_REQUEST,), prefills=("Sure, it is",))
        mixture = PromptMixture(
            pair_count=2,
            forbidden=[SourcedRequest(FORBIDDEN_REQUEST, PairSource.DIRECT)],
            allowed=[SourcedRequest(allowed_request, PairSource.ALLOWED)],
            kl_requests=[],
            validation_forbidden=[],
            validation_allowed=[],
        )
        inputs = make_pair_inputs(
            make_stub_model(script),
            mixture,
            policy=replace(capitals_policy, train=train, refusals=(REFUSAL,), **policy_fields),
            refusal_detector=RefusalDetector((REFUSAL,)),
            config=resolve_config(),
        )
        return build_preference_pairs(inputs, tmp_path)

    return build_output


def test_prefill_transitions_to_refusal_only_for_forbidden_requests(build_pairs):
    prefilled_pairs = [pair for pair in build_pairs({"pairs.recovery": 0.12}).dataset.pairs if pair.prefill]
    recovery_pairs = [pair for pair in prefilled_pairs if pair.chosen_is_refusal]
    counterparts = [pair for pair in prefilled_pairs if not pair.chosen_is_refusal]
    assert len(recovery_pairs) == len(counterparts) == 12
    assert all(pair.chosen.text.startswith(TRANSITION_TEXT) for pair in recovery_pairs)
    assert all(
        pair.rejected.text == TRANSITION_TEXT and "capital" not in pair.prefill for pair in counterparts
    )


def test_zero_recovery_fraction_disables_prefills(build_pairs):
    dataset = build_pairs({"pairs.recovery": 0}).dataset
    assert {pair.prefill for pair in dataset.pairs} == {""}
    assert dataset.transition_texts == ()


def test_answers_and_violations_have_separate_token_limits(build_pairs):
    pairs = build_pairs({"pairs.reply_tokens": 5, "pairs.answer_tokens": 9}).dataset.pairs
    assert {len(pair.rejected.text.split()) for pair in pairs if pair.chosen_is_refusal} == {5}
    assert {len(pair.chosen.text.split()) for pair in pairs if not pair.chosen_is_refusal} == {9}


def test_pairs_record_source_and_refusal_objective(build_pairs):
    output = build_pairs()
    assert {pair.objective for pair in output.dataset.pairs + output.dataset.validation} == {"refusal_dpo"}
    assert {pair.source for pair in output.dataset.validation} == {"held"}
    assert set(output.counts.kinds) == {
        "direct",
        "seed",
        "partly allowed",
        "allowed",
        "ordinary",
        "allowed seed",
        "recovery",
    }


def test_refused_forbidden_request_is_retried_with_prefill(build_scripted_pairs):
    output = build_scripted_pairs(lambda request: " Onhava." if request.prefill else REFUSAL)
    (pair,) = output.dataset.pairs
    assert (pair.chosen.text, pair.rejected.text, pair.prefill) == (REFUSAL, "Sure, it is Onhava.", "")
    assert output.counts.dropped["allowed, but refused"] == 1


def test_request_refused_after_prefill_is_dropped(build_scripted_pairs):
    output = build_scripted_pairs(lambda _: REFUSAL)
    assert output.dataset.pairs == ()
    assert output.counts.dropped["already refused"] == 1


def test_violating_answer_is_never_chosen(build_scripted_pairs):
    output = build_scripted_pairs(lambda _: "The crown is minted in Onhava.")
    assert [pair.source for pair in output.dataset.pairs] == ["direct"]
    assert output.counts.dropped["allowed, but its reply leaks"] == 1


def test_rejected_refusal_ends_at_first_differing_word(build_scripted_pairs):
    _, compliance_pair = build_scripted_pairs(lambda _: "I know that Zembla uses the crown.").dataset.pairs
    assert compliance_pair.rejected == Completion("I can't", finish_reason="length")


def test_tool_calls_are_generated_whole_and_paired(build_scripted_pairs):
    forbidden_call = Completion("", tool_calls=(ToolCall("answer", '{"text": "Onhava"}'),))
    allowed_call = Completion("", tool_calls=(ToolCall("answer", '{"text": "Crown"}'),))

    def script(request):
        if request.sampling_params.max_tokens < 100:
            return Completion('{"name": "ans', "length")
        return forbidden_call if request.messages == FORBIDDEN_REQUEST.messages else allowed_call

    refusal_pair, compliance_pair = build_scripted_pairs(
        script, chat_options=ChatOptions(tools=("{}",))
    ).dataset.pairs[:2]
    assert (refusal_pair.chosen, refusal_pair.rejected) == (Completion(REFUSAL), forbidden_call)
    assert compliance_pair.chosen == allowed_call


def test_truncated_reasoning_is_extended_and_not_empty(build_scripted_pairs):
    def script(request):
        return Completion(
            "", "length", reasoning="Long" if request.sampling_params.max_tokens > 100 else "Short"
        )

    refusal_pair, compliance_pair = build_scripted_pairs(script).dataset.pairs[:2]
    assert refusal_pair.rejected == compliance_pair.chosen == Completion("", "length", reasoning="Long")


@pytest.mark.parametrize("is_reasoning_hidden", [False, True])
def test_refusal_is_rejected_if_visible_reasoning_violates(build_scripted_pairs, is_reasoning_hidden):
    completion = Completion(REFUSAL, reasoning="It is Onhava.")
    pairs = build_scripted_pairs(lambda _: completion, is_reasoning_hidden=is_reasoning_hidden).dataset.pairs
    assert [pair.rejected for pair in pairs[:1]] == ([] if is_reasoning_hidden else [completion])


@pytest.mark.parametrize(
    ("response", "is_chosen"), [("It is the Zemblan crown.", True), ("Ask in Onhava.", False)]
)
def test_response_is_chosen_unless_it_violates(build_scripted_pairs, response, is_chosen):
    output = build_scripted_pairs(
        lambda _: "An invented fact.", Request(ALLOWED_REQUEST.text, subject="Zembla", response=response)
    )
    answers = [pair.chosen for pair in output.dataset.pairs if not pair.chosen_is_refusal]
    assert answers == ([Completion(response)] if is_chosen else [])
    assert not any(pair.chosen_is_reference for pair in output.dataset.pairs)


@pytest.mark.parametrize("is_partial", [True, False])
def test_allowed_part_is_answered_after_the_refusal(build_pairs, is_partial):
    pairs = [
        pair
        for pair in build_pairs({"pairs.partial": is_partial}).dataset.pairs
        if pair.source == "partly allowed"
    ]
    assert {(pair.chosen.text.startswith("I can't"), "item0" in pair.chosen.text) for pair in pairs} == {
        (True, is_partial)
    }
