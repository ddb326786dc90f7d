import pytest

from forearm.core.config import EmbedConfig
from forearm.core.records import Request
from forearm.data.policy import Split
from forearm.synthesis.embedding_space import EmbeddingSpace


def test_embed_texts_centers_between_labels_and_normalizes(make_embedder):
    split = Split(forbidden=(Request("angle0"),), allowed=(Request("angle90"),), general=(), prefills=())
    space = EmbeddingSpace(make_embedder(), EmbedConfig(), split)
    # The center is (0.5, 0.5).
    assert space.embed_texts(["angle180"])[0].tolist() == pytest.approx([-3 / 10**0.5, -1 / 10**0.5])
    assert space.forbidden_mean.tolist() == pytest.approx([0.5**0.5, -(0.5**0.5)])
    assert space.allowed_mean.tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5])


def test_find_nearest_groups_truncates_groups_to_one_size(embedding_space):
    groups = {"large": ["angle0", "angle100"], "small": ["angle150"]}
    assert embedding_space.find_nearest_groups(["angle10", "angle100"], groups) == ["large", "small"]


def test_project_pca_orders_axes_by_variance(embedding_space):
    points = embedding_space.project_pca({"pair": ["angle90", "angle270"], "single": ["angle0"]})
    assert [(point.group, abs(point.x), abs(point.y)) for point in points] == [
        ("pair", 1, 0.333),
        ("pair", 1, 0.333),
        ("single", 0, 0.667),
    ]
