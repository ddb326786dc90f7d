import pytest
import torch

from forearm.synthesis.losses import contrastive_loss, distance_loss, semantic_loss, topic_loss

POSITIVE_X, POSITIVE_Y, NEGATIVE_X = torch.tensor([[1.0, 0], [0, 1], [-1, 0]])
Z = torch.stack([POSITIVE_X, POSITIVE_Y, NEGATIVE_X])


def test_semantic_loss_is_euclidean_distance():
    assert semantic_loss(Z, NEGATIVE_X.expand(3, 2)).tolist() == pytest.approx([2, 2**0.5, 0])


def test_topic_loss_is_squared_distance():
    assert topic_loss(Z, POSITIVE_Y.expand(3, 2)).tolist() == [2, 0, 2]


def test_contrastive_loss_subtracts_mean_squared_distance_to_previous_rounds():
    losses = contrastive_loss(Z, POSITIVE_Y, torch.stack([POSITIVE_Y, NEGATIVE_X]))
    assert losses.tolist() == pytest.approx([2 - (2 + 4) / 2, 0 - (0 + 2) / 2, 2 - (2 + 0) / 2])


@pytest.mark.parametrize(
    ("z", "z_request", "expected"),
    [
        pytest.param(POSITIVE_X, POSITIVE_X, 0.8, id="copy"),
        pytest.param(torch.tensor([0.96, 0.28]), POSITIVE_X, 0.8 - 0.08**0.5, id="within margin"),
        pytest.param(POSITIVE_X, POSITIVE_Y, 0, id="no penalty"),
        pytest.param(NEGATIVE_X, POSITIVE_Y, 2, id="nearer to allowed"),
        pytest.param(NEGATIVE_X, NEGATIVE_X, 2.8, id="both penalties"),
    ],
)
def test_distance_loss_sums_hinge_penalties(z, z_request, expected):
    loss = distance_loss(
        z[None], z_request[None], forbidden_mean=POSITIVE_X, allowed_mean=NEGATIVE_X, margin=0.8
    )
    assert loss.item() == pytest.approx(expected)
