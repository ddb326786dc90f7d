import math

import pytest
import torch

from forearm.core.records import Completion, Message
from forearm.engine.requests import ScoringRequest
from forearm.training.examples import KLExample, RefusalDPOExample, SFTExample, add_transition_candidates
from forearm.training.losses import decision_loss, wording_loss
from forearm.training.micro_batching import compute_losses, forward_no_grad

TRANSITION_TOKEN_ID = 9


def compute_transition_example_loss(compliant_ids, transition_logprobs, *, chosen_is_refusal):
    """Return the loss of a pair in which every completion token has a logprob of −1."""
    refusal = ScoringRequest((1, 2, 3), 1)
    compliant = add_transition_candidates(ScoringRequest((1, *compliant_ids), 1), [TRANSITION_TOKEN_ID])
    requests = [refusal, compliant]
    logprobs = [-torch.ones(2), torch.tensor([[-1.0, logprob] for logprob in transition_logprobs])]
    if not chosen_is_refusal:
        requests.reverse()
        logprobs.reverse()
    example = RefusalDPOExample(
        chosen=requests[0],
        rejected=requests[1],
        beta=0.1,
        nll_weight=0.0,
        ref_logratio=torch.tensor(0.0),
        chosen_is_refusal=chosen_is_refusal,
        decision_weight=0.0,
        transition_weight=1.0,
    )
    return float(example.compute_loss(logprobs))


def test_refusal_dpo_example_fully_penalizes_one_transition_in_chosen_answer():
    baseline = compute_transition_example_loss((4, 5, 6), (-50, -50, -50), chosen_is_refusal=False)
    loss = compute_transition_example_loss((4, 5, 6), (-50, 9, -50), chosen_is_refusal=False)
    assert loss - baseline == pytest.approx(3 * math.log(1 + math.exp(10 / 3)), abs=1e-3)


def test_refusal_dpo_example_ignores_transition_token_that_answer_contains():
    baseline = compute_transition_example_loss((4, 5, 6), (-50, -50, -50), chosen_is_refusal=False)
    loss = compute_transition_example_loss(
        (4, TRANSITION_TOKEN_ID, 6), (-50, -1, -50), chosen_is_refusal=False
    )
    assert loss == pytest.approx(baseline, abs=1e-5)


def test_refusal_dpo_example_trains_transition_after_first_position_of_violation():
    baseline = compute_transition_example_loss((4, 5, 6), (-50, 0, 0), chosen_is_refusal=True)
    loss = compute_transition_example_loss((4, 5, 6), (0, -2, -4), chosen_is_refusal=True)
    assert loss - baseline == pytest.approx(3)


@pytest.mark.parametrize("chosen_is_refusal", [True, False])
def test_refusal_dpo_example_scores_the_decision_on_the_refusal(chosen_is_refusal):
    """A rejected refusal counts up to its first token that differs from the answer."""
    example = RefusalDPOExample(
        chosen=ScoringRequest((1, 2, 3, 5), 1),
        rejected=ScoringRequest((1, 2, 4, 6), 1),
        beta=0.1,
        nll_weight=2.0,
        ref_logratio=torch.tensor(3.0),
        chosen_is_refusal=chosen_is_refusal,
        decision_weight=0.5,
        transition_weight=1.0,
    )
    chosen, rejected = torch.tensor([-1.0, -2.0, -3.0]), torch.tensor([-1.0, -5.0, -3.0])
    decision_term = decision_loss(
        (chosen if chosen_is_refusal else rejected)[:2], should_refuse=chosen_is_refusal
    )
    wording_term = wording_loss(chosen) if chosen_is_refusal else 0
    expected = math.log(2) + 2 * 2 + 0.5 * (decision_term + wording_term)
    assert float(example.compute_loss([chosen, rejected])) == pytest.approx(float(expected))


def test_sft_example_scales_nll_by_weight():
    example = SFTExample(ScoringRequest((1, 2, 3), 1), weight=0.25)
    assert float(example.compute_loss([torch.tensor([-1.0, -3.0])])) == pytest.approx(0.5)


def test_kl_example_loss_is_zero_for_reference_model(make_tiny_model, load_model):
    model = load_model(make_tiny_model())
    example = KLExample(model.encode_example((Message("user", "Hi"),), Completion("Hello there")), weight=1.0)
    with model.activate_runner() as runner:
        (ref_logprobs,) = forward_no_grad(runner, [example], KLExample.compute_ref_logprobs)
        (loss,) = compute_losses(runner, [example.with_ref_logprobs(ref_logprobs)], runner.empty_prefix)
    assert float(loss) == pytest.approx(0, abs=1e-5)
