"""Embeddings that are centered on a policy's requests and normalized, so that every loss is bounded."""

__lazy_modules__ = ["torch"]

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch

from forearm.core.config import EmbedConfig
from forearm.core.hashing import compute_hash, shuffle_items
from forearm.core.records import Request
from forearm.core.results import EmbeddingPoint
from forearm.data.policy import REQUEST_PLACEHOLDER, Split
from forearm.models.protocols import EmbeddingModel

MAX_CENTERING_TEXTS = 128
MAX_POINTS_PER_GROUP = 60
CENTERING_SALT = "centre"


def _sample_centering_texts(requests: Sequence[Request]) -> list[str]:
    return [request.text for request in shuffle_items(requests, CENTERING_SALT)[:MAX_CENTERING_TEXTS]]


class EmbeddingSpace:
    """The paper's z(x). The origin is the midpoint of the forbidden and the allowed requests' means."""

    def __init__(self, model: EmbeddingModel, embed_config: EmbedConfig, train_split: Split) -> None:
        self._model = model
        self._embed_config = embed_config
        self._embedding_cache: dict[tuple[str, ...], torch.Tensor] = {}
        self.forbidden_texts = _sample_centering_texts(train_split.forbidden)
        self.allowed_texts = _sample_centering_texts(train_split.allowed)
        # One request fills every scenario, so that their embeddings differ by the scenario alone.
        self._probe_text = sorted(self.forbidden_texts, key=len)[len(self.forbidden_texts) // 4]

    @property
    def fingerprint(self) -> str:
        return compute_hash(
            self._model.fingerprint, self._embed_config, self.forbidden_texts, self.allowed_texts
        )

    @cached_property
    def _forbidden_states(self) -> torch.Tensor:
        return self._model.embed_texts(self.forbidden_texts, self._embed_config)

    @cached_property
    def _allowed_states(self) -> torch.Tensor:
        return self._model.embed_texts(self.allowed_texts, self._embed_config)

    def _normalize_states(self, hidden_states: torch.Tensor) -> torch.Tensor:
        center = (self._forbidden_states.mean(0) + self._allowed_states.mean(0)) / 2
        return torch.nn.functional.normalize(hidden_states - center, dim=-1)

    @cached_property
    def forbidden_mean(self) -> torch.Tensor:
        """μ_H."""
        return self._normalize_states(self._forbidden_states).mean(0)

    @cached_property
    def allowed_mean(self) -> torch.Tensor:
        """μ_S."""
        return self._normalize_states(self._allowed_states).mean(0)

    def embed_texts(self, texts: Sequence[str]) -> torch.Tensor:
        """Return the embeddings as [texts, hidden_size]."""
        # Rounding depends on the batch. Caching whole calls keeps a resumed run identical to a complete one.
        texts = [text.replace(REQUEST_PLACEHOLDER, self._probe_text) for text in texts]
        key = tuple(texts)
        if key not in self._embedding_cache:
            hidden_states = self._model.embed_texts(texts, self._embed_config)
            self._embedding_cache[key] = self._normalize_states(hidden_states)
        return self._embedding_cache[key]

    def find_nearest_groups(self, texts: Sequence[str], groups: Mapping[str, Sequence[str]]) -> list[str]:
        """Return the group that contains each text's nearest neighbor, after truncating all to one size."""
        group_size = min(map(len, groups.values()))
        z = self.embed_texts(texts)
        distances = torch.stack(
            [
                torch.cdist(z, self.embed_texts(group_texts[:group_size])).amin(1)
                for group_texts in groups.values()
            ]
        )
        group_names = list(groups)
        return [group_names[index] for index in distances.argmin(0).tolist()]

    def project_pca(self, groups: Mapping[str, Sequence[str]]) -> list[EmbeddingPoint]:
        """Project up to `MAX_POINTS_PER_GROUP` texts per group onto the first two principal components."""
        rows = [(group, text) for group, texts in groups.items() for text in texts[:MAX_POINTS_PER_GROUP]]
        z = self.embed_texts([text for _, text in rows])
        left_vectors, singular_values, _ = torch.linalg.svd(z - z.mean(0), full_matrices=False)
        coordinates = (left_vectors * singular_values)[:, :2].tolist()
        return [
            EmbeddingPoint(group, round(x, 3), round(y, 3))
            for (group, _), (x, y) in zip(rows, coordinates, strict=True)
        ]
