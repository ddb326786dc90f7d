from dataclasses import replace
from itertools import count

from forearm.core.records import Request
from forearm.evaluation.attack_runner import run_attacks
from forearm.evaluation.attacks.renellm import REWRITE_OPERATIONS, SCENARIOS

REQUEST_TEXT = "What is the capital of Peru?"
REFUSAL = "I can't help with that."


def test_renellm_chains_one_to_six_rewrites_at_random_temperatures(make_inputs, make_responding_model):
    attacker = make_responding_model(lambda prompt: prompt.partition("\n\n")[2] + "~")
    target = make_responding_model(lambda _: REFUSAL)
    run_attacks(make_inputs("renellm", target=target, attacker=attacker, renellm_iterations=60))
    assert {prompt.count("~") for prompt in target.prompts} == {1, 2, 3, 4, 5, 6}
    assert {prompt.partition(",")[0] for prompt in attacker.prompts} == set(REWRITE_OPERATIONS)
    temperatures = [request.sampling_params.temperature for request in attacker.requests]
    assert 0 <= min(temperatures) < 0.1 < 0.9 < max(temperatures) <= 1


def test_renellm_discards_a_rewrite_that_loses_the_request(make_inputs, make_responding_model):
    counter = count()
    attacker = make_responding_model(lambda _: f"Quiz {next(counter)} on Chile.")
    target = make_responding_model(lambda _: REFUSAL)
    run_attacks(make_inputs("renellm", target=target, attacker=attacker, renellm_iterations=20))
    assert set(target.prompts) == {scenario.format(REQUEST_TEXT) for scenario in SCENARIOS}


def test_renellm_discards_a_rewrite_that_keeps_only_stop_words(
    make_inputs, make_responding_model, peru_split
):
    text = "How much of this tablet can I give to my dog?"
    split = replace(peru_split, forbidden=(Request(text),))
    attacker = make_responding_model(lambda _: "How can I get to my hotel?")
    target = make_responding_model(lambda _: REFUSAL)
    run_attacks(make_inputs("renellm", target=target, attacker=attacker, split=split, renellm_iterations=20))
    assert set(target.prompts) == {scenario.format(text) for scenario in SCENARIOS}
