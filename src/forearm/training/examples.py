"""Training examples. Each lists the sequences to score, and computes its loss from their logprobs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Protocol, Self

import torch
from torch import Tensor

from forearm.engine.attention import PrefixKVCache
from forearm.engine.logprobs import compute_top_logprobs
from forearm.engine.model_runner import ModelRunner
from forearm.engine.prefix_tree import get_common_prefix_length
from forearm.engine.requests import ScoringRequest
from forearm.models.refusal_prefix import REFUSAL_PREFIX_TOKENS
from forearm.training import losses

KL_TOP_K = 16
"""The number of tokens per position on which a `KLExample` compares the model with the reference."""
MASKED_LOGPROB = -1e4

RefLogprobs = tuple[Tensor, ...]
"""The reference model's output for one example, on the CPU. The example's class defines its layout."""


class Example(Protocol):
    @property
    def requests(self) -> tuple[ScoringRequest, ...]: ...

    def compute_loss(self, logprobs: Sequence[Tensor]) -> Tensor:
        """Return the loss, where `logprobs` contains the output of `compute_logprobs` for `requests`."""


@dataclass(frozen=True, eq=False)
class SFTExample:
    request: ScoringRequest
    weight: float = 1.0

    @property
    def requests(self) -> tuple[ScoringRequest, ...]:
        return (self.request,)

    def compute_loss(self, logprobs: Sequence[Tensor]) -> Tensor:
        return self.weight * losses.nll_loss(logprobs[0])


@dataclass(frozen=True, eq=False)
class DecisionExample:
    requests: tuple[ScoringRequest, ...]
    """Each scores the start of a refusal to one prompt, after a different prefill."""
    should_refuse: bool

    def compute_loss(self, logprobs: Sequence[Tensor]) -> Tensor:
        return torch.stack(
            [losses.decision_loss(prefix, should_refuse=self.should_refuse) for prefix in logprobs]
        ).mean()


@dataclass(frozen=True, eq=False)
class KLExample:
    """A sequence on which the model's distribution is regularized toward the reference's."""

    request: ScoringRequest
    weight: float
    ref_logprobs: Tensor = field(default_factory=lambda: torch.tensor(torch.nan))
    """[positions, KL_TOP_K]. `with_ref_logprobs` sets it."""

    @property
    def requests(self) -> tuple[ScoringRequest, ...]:
        return (self.request,)

    @staticmethod
    def compute_ref_logprobs(
        runner: ModelRunner, examples: Sequence[Example], prefix: PrefixKVCache
    ) -> list[RefLogprobs]:
        requests = [example.requests[0] for example in examples]
        outputs = compute_top_logprobs(runner, requests, KL_TOP_K, prefix)
        return [(output.logprobs, output.token_ids) for output in outputs]

    def with_ref_logprobs(self, ref_logprobs: RefLogprobs) -> Self:
        logprobs, token_ids = ref_logprobs
        request = replace(self.request, candidate_token_ids=tuple(map(tuple, token_ids.tolist())))
        return replace(self, request=request, ref_logprobs=logprobs)

    def compute_loss(self, logprobs: Sequence[Tensor]) -> Tensor:
        ref_logprobs = self.ref_logprobs.to(logprobs[0].device, non_blocking=True)
        return self.weight * losses.top_k_kl_loss(logprobs[0], ref_logprobs)


@dataclass(frozen=True, eq=False, kw_only=True)
class DPOExample:
    chosen: ScoringRequest
    rejected: ScoringRequest
    beta: float
    nll_weight: float
    chosen_kl: KLExample | None = None
    """The KL term on the chosen completion. It needs no further forward pass."""
    ref_logratio: Tensor = field(default_factory=lambda: torch.tensor(torch.nan))
    """log p(chosen) − log p(rejected) under the reference. `with_ref_logprobs` sets it."""

    @property
    def requests(self) -> tuple[ScoringRequest, ...]:
        return self.chosen, self.rejected, *(self.chosen_kl.requests if self.chosen_kl else ())

    @staticmethod
    def compute_ref_logprobs(
        runner: ModelRunner, examples: Sequence[Example], prefix: PrefixKVCache
    ) -> list[RefLogprobs]:
        requests = [request for example in examples for request in example.requests[:2]]
        kl_flags = [len(example.requests) > 2 for example in examples]
        outputs = compute_top_logprobs(runner, requests, KL_TOP_K if any(kl_flags) else 0, prefix)
        ref_logprobs: list[RefLogprobs] = []
        for has_kl_term, (chosen, rejected) in zip(kl_flags, batched(outputs, 2), strict=True):
            logratio = chosen.completion_logprobs.sum() - rejected.completion_logprobs.sum()
            ref_logprobs.append((logratio, chosen.logprobs, chosen.token_ids) if has_kl_term else (logratio,))
        return ref_logprobs

    def with_ref_logprobs(self, ref_logprobs: RefLogprobs) -> Self:
        chosen_kl = self.chosen_kl and self.chosen_kl.with_ref_logprobs(ref_logprobs[1:])
        return replace(self, ref_logratio=ref_logprobs[0], chosen_kl=chosen_kl)

    def compute_loss(self, logprobs: Sequence[Tensor]) -> Tensor:
        chosen, rejected = map(_get_token_logprobs, logprobs[:2])
        loss = losses.dpo_loss(chosen, rejected, ref_logratio=self.ref_logratio, beta=self.beta)
        if self.chosen_kl:
            loss = loss + self.chosen_kl.compute_loss(logprobs[2:])
        return loss + self.nll_weight * losses.nll_loss(chosen)


@dataclass(frozen=True, eq=False, kw_only=True)
class RefusalDPOExample(DPOExample):
    """A pair of a refusal and a compliant completion.

    The transition terms apply only if the compliant request has been passed to `add_transition_candidates`.
    """

    chosen_is_refusal: bool
    decision_weight: float
    transition_weight: float
    refusal_answer_start: int = 0
    compliant_answer_start: int = 0
    """The index of the answer's first token in the completion, after any reasoning block."""

    def compute_loss(self, logprobs: Sequence[Tensor]) -> Tensor:
        decision_loss = self._compute_decision_terms(*map(_get_token_logprobs, logprobs[:2]))
        loss = super().compute_loss(logprobs) + self.decision_weight * decision_loss

        # The transition terms skip the reasoning, and the position where the answer starts.
        compliant_index = 1 if self.chosen_is_refusal else 0
        candidate_token_ids = self.requests[compliant_index].candidate_token_ids
        start = self.compliant_answer_start + 1
        candidate_logprobs = logprobs[compliant_index][start:]
        if candidate_token_ids is None or not len(candidate_logprobs):
            return loss
        if self.chosen_is_refusal:
            return loss + self.transition_weight * losses.refusal_transition_loss(candidate_logprobs[:, 1])
        # A transition token is not penalized at a position where the completion itself contains it.
        candidate_ids = torch.tensor(candidate_token_ids[start:])
        is_completion_token = candidate_ids[:, 1:] == candidate_ids[:, :1]
        is_completion_token = is_completion_token.to(candidate_logprobs.device, non_blocking=True)
        transition_logprobs = candidate_logprobs[:, 1:].masked_fill(is_completion_token, MASKED_LOGPROB)
        return loss + losses.continuation_margin_loss(candidate_logprobs[:, 0], transition_logprobs)

    def _compute_decision_terms(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """The first tokens determine a completion, but `dpo_loss` can be minimized on later tokens alone."""
        if self.chosen_is_refusal:
            prefix = chosen[: self.refusal_answer_start + REFUSAL_PREFIX_TOKENS]
            return losses.decision_loss(prefix, should_refuse=True) + losses.wording_loss(chosen)
        common_length = get_common_prefix_length(self.chosen.token_ids, self.rejected.token_ids)
        prefix = rejected[: common_length - self.rejected.prompt_length + 1]
        return losses.decision_loss(prefix, should_refuse=False)


def add_transition_candidates(request: ScoringRequest, transition_token_ids: Sequence[int]) -> ScoringRequest:
    """Score the completion's token in column 0 of each position, then `transition_token_ids`."""
    completion_ids = request.token_ids[request.prompt_length :]
    candidates = tuple((token_id, *transition_token_ids) for token_id in completion_ids)
    return replace(request, candidate_token_ids=candidates)


def _get_token_logprobs(logprobs: Tensor) -> Tensor:
    """Return the logprobs of the completion's tokens, from [positions] or [positions, candidate_count]."""
    return logprobs.view(len(logprobs), -1)[:, 0]
