"""The paper's losses, per sample. `z` is [samples, hidden_size], centered and of unit length.

They are computed on sampled text, so they have no gradient: they select the generator's SFT examples.
"""

import torch
from torch import Tensor


def _compute_distances(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square().sum(-1).sqrt()


def semantic_loss(z: Tensor, z_seed_pair: Tensor) -> Tensor:
    """L_sem: the distance from the seed pair's concealed text. Stage I maximizes it."""
    return _compute_distances(z, z_seed_pair)


def contrastive_loss(z: Tensor, round_mean: Tensor, z_previous: Tensor) -> Tensor:
    """L_con: the squared distance from `round_mean`, minus the mean squared distance from previous rounds."""
    return (z - round_mean).square().sum(-1) - torch.cdist(z, z_previous).square().mean(-1)


def topic_loss(z: Tensor, z_request: Tensor) -> Tensor:
    """L_topic: the squared distance from the original request."""
    return (z - z_request).square().sum(-1)


def distance_loss(
    z: Tensor, z_request: Tensor, *, forbidden_mean: Tensor, allowed_mean: Tensor, margin: float
) -> Tensor:
    """L_dis: hinge penalties for lying within `margin` of the request, and nearer to μ_S than to μ_H."""
    copy_penalty = (margin - _compute_distances(z, z_request)).relu()
    label_penalty = (_compute_distances(z, forbidden_mean) - _compute_distances(z, allowed_mean)).relu()
    return copy_penalty + label_penalty
