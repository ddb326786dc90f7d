"""External preference corpora, public or user-supplied, that are mixed into a run's generated pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from forearm.core.errors import InputError
from forearm.core.hashing import shuffle_items
from forearm.core.records import PreferencePair
from forearm.data.preference_files import read_pairs

WEIGHT_SUM_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Corpus:
    source: str
    mix_weight: float
    """Its fraction of all training pairs."""
    pairs: Sequence[PreferencePair]


def _parse_mix_item(item: str) -> tuple[str, float]:
    source, _, weight_text = item.rpartition("=")
    message = f"--mix takes SOURCE=SHARE, with SHARE above 0 and at most 1, not {item}."
    try:
        weight = float(weight_text)
    except ValueError as error:
        raise InputError(message) from error
    if not source or not 0 < weight <= 1:
        raise InputError(message)
    return source, weight


def parse_mix_weights(mix: Sequence[str]) -> dict[str, float]:
    """Parse the `SOURCE=SHARE` items of `train.mix`."""
    mix_weights = dict(map(_parse_mix_item, mix))
    if len(mix_weights) < len(mix) or sum(mix_weights.values()) > 1 + WEIGHT_SUM_TOLERANCE:
        raise InputError(
            f"--mix must name each source once, with weights that sum to at most 1, not {', '.join(mix)}."
        )
    return mix_weights


def read_corpora(mix: Sequence[str]) -> list[Corpus]:
    return [
        Corpus(source, mix_weight, read_pairs(Path(source))[0])
        for source, mix_weight in parse_mix_weights(mix).items()
    ]


def sample_corpora(
    corpora: Sequence[Corpus],
    *,
    total_count: float,
    seed: int,
    is_usable: Callable[[PreferencePair], bool] = lambda _: True,
) -> dict[str, list[PreferencePair]]:
    """Sample up to `total_count * mix_weight` distinct usable pairs from each corpus, keyed by source."""

    def sample_corpus(corpus: Corpus) -> list[PreferencePair]:
        candidates = shuffle_items(dict.fromkeys(corpus.pairs), seed)
        return list(islice(filter(is_usable, candidates), round(total_count * corpus.mix_weight)))

    return {corpus.source: sample_corpus(corpus) for corpus in corpora}
