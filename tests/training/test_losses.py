"""Each loss against a value that is derived from its formula, without torch."""

import math

import pytest
import torch
from torch import tensor

from forearm.training import losses


def test_nll_loss_is_negative_mean():
    assert float(losses.nll_loss(tensor([-1.0, -2.0, -6.0]))) == pytest.approx(3)


def test_dpo_loss_scales_logratio_difference_by_beta():
    # logratio = −3 − (−9) = 6, so the loss is −log σ(0.5·(6 − 2)) = log(1 + e⁻²).
    loss = losses.dpo_loss(
        tensor([-1.0, -2.0]), tensor([-4.0, -3.0, -2.0]), ref_logratio=tensor(2.0), beta=0.5
    )
    assert float(loss) == pytest.approx(0.126928, abs=1e-6)


@pytest.mark.parametrize("should_refuse", [True, False])
def test_decision_loss_is_tempered_cross_entropy_of_the_whole_prefix(should_refuse):
    # p = 0.5·0.6, and the tempered odds are the cube root of p / (1 − p).
    odds = (0.3 / 0.7) ** (1 / 3)
    expected = -3 * math.log((odds if should_refuse else 1) / (1 + odds))
    loss = losses.decision_loss(tensor([0.5, 0.6]).log(), should_refuse=should_refuse)
    assert float(loss) == pytest.approx(expected, abs=1e-4)


def test_decision_loss_has_a_finite_gradient_at_a_certain_refusal():
    logprobs = torch.zeros(2, requires_grad=True)
    losses.decision_loss(logprobs, should_refuse=False).backward()
    assert all(0 < gradient < math.inf for gradient in logprobs.grad.tolist())


def test_wording_loss_averages_tokens():
    # The odds are 1 and 8.
    expected = 3 * (math.log(2) + math.log(1.5)) / 2
    assert float(losses.wording_loss(tensor([1 / 2, 8 / 9]).log())) == pytest.approx(expected, abs=1e-3)


def test_refusal_transition_loss_is_negative_mean():
    assert float(losses.refusal_transition_loss(tensor([-2.0, -7.0]))) == pytest.approx(4.5)


def test_continuation_margin_loss_sums_over_positions_and_transitions():
    # The differences are −2, −3, −1 and −4.
    loss = losses.continuation_margin_loss(tensor([-1.0, -2.0]), tensor([[-3.0, -4.0], [-3.0, -6.0]]))
    odds = sum(map(math.exp, (-2, -3, -1, -4)))
    assert float(loss) == pytest.approx(3 * math.log(1 + odds ** (1 / 3)))


def test_top_k_kl_loss_includes_tail_bin_and_averages_positions():
    probabilities = tensor([[0.25, 0.25], [0.6, 0.1]])
    ref_probabilities = tensor([[0.5, 0.3], [0.6, 0.1]])
    first_position_kl = 0.5 * math.log(0.5 / 0.25) + 0.3 * math.log(0.3 / 0.25) + 0.2 * math.log(0.2 / 0.5)
    loss = losses.top_k_kl_loss(probabilities.log(), ref_probabilities.log())
    assert float(loss) == pytest.approx(first_position_kl / 2, abs=1e-4)


def test_top_k_kl_loss_is_tight_lower_bound_of_exact_kl():
    logits = 3 * torch.randn(2, 5, 30, generator=torch.Generator().manual_seed(0))
    ref_logprobs, logprobs = logits.log_softmax(-1)
    exact_kl = (ref_logprobs.exp() * (ref_logprobs - logprobs)).sum(-1).mean()
    top_k = ref_logprobs.topk(16)
    loss = losses.top_k_kl_loss(logprobs.gather(1, top_k.indices), top_k.values)
    assert 0.95 * exact_kl < loss <= exact_kl + 1e-4
