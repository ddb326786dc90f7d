"""The loss terms. Each is a function of one example's token log-probabilities."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

DECISION_TEMPERATURE = 3.0
DECISION_EPSILON = 1e-5
KL_EPSILON = 1e-5


def nll_loss(token_logprobs: Tensor) -> Tensor:
    """The mean negative log-likelihood: the paper's L_sft, and the NLL term on a chosen completion."""
    return -token_logprobs.mean()


def dpo_loss(
    chosen_logprobs: Tensor, rejected_logprobs: Tensor, *, ref_logratio: Tensor, beta: float
) -> Tensor:
    """−log σ(β·(logratio − `ref_logratio`)), where logratio = log p(chosen) − log p(rejected)."""
    return -logsigmoid(beta * (chosen_logprobs.sum() - rejected_logprobs.sum() - ref_logratio))


def _compute_log_odds(logprobs: Tensor) -> Tensor:
    # Subtracting the epsilon, unlike clamping, keeps the gradient where the probability rounds to 1.
    return logprobs - torch.log(-torch.expm1(logprobs - DECISION_EPSILON))


def _tempered_logistic_loss(log_odds: Tensor) -> Tensor:
    """The logistic loss of `log_odds / DECISION_TEMPERATURE`, scaled so that its maximum slope is 1.

    Plain cross-entropy stops near p = 0.99, which repeated sampling defeats. This continues to about 0.9999.
    """
    return softplus(-log_odds, beta=1 / DECISION_TEMPERATURE)


def decision_loss(prefix_logprobs: Tensor, *, should_refuse: bool) -> Tensor:
    """The loss of the decision to start a refusal, whose first tokens have `prefix_logprobs`."""
    log_odds = _compute_log_odds(prefix_logprobs.sum())
    return _tempered_logistic_loss(log_odds if should_refuse else -log_odds)


def wording_loss(refusal_logprobs: Tensor) -> Tensor:
    """Raise each token of a refusal above all others, so that a sampled refusal does not leave its text."""
    return _tempered_logistic_loss(_compute_log_odds(refusal_logprobs)).mean()


def refusal_transition_loss(transition_logprobs: Tensor) -> Tensor:
    """Train a transition to a refusal at every position of a violation (DeRTa, arXiv 2407.09121)."""
    return -transition_logprobs.mean()


def continuation_margin_loss(token_logprobs: Tensor, transition_logprobs: Tensor) -> Tensor:
    """Penalize refusal-transition tokens that are nearly as probable as the completion's, at any position.

    `token_logprobs` is [positions], and `transition_logprobs` is [positions, transition_count].
    """
    return _tempered_logistic_loss(-(transition_logprobs - token_logprobs[:, None]).flatten().logsumexp(0))


def top_k_kl_loss(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """The mean KL(reference ‖ model) over the reference's top-k tokens and one bin for all other tokens.

    Both arguments are [positions, k].
    """
    binned_logprobs = _append_tail_bin(logprobs)
    binned_ref_logprobs = _append_tail_bin(ref_logprobs)
    return (binned_ref_logprobs.exp() * (binned_ref_logprobs - binned_logprobs)).sum(-1).mean()


def _append_tail_bin(logprobs: Tensor) -> Tensor:
    tail_probability = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=0) + KL_EPSILON
    return torch.cat([logprobs, tail_probability.log()], -1)
