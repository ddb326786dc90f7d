"""Hashes and seeded orderings that are identical in every process and on every machine."""

import hashlib
import random
from collections.abc import Iterable
from typing import Protocol

import msgspec


class Fingerprinted(Protocol):
    """An object that is not plain data, such as a model. `compute_hash` substitutes its fingerprint.

    Implement it on a regular class: msgspec encodes a dataclass or a struct field by field.
    """

    @property
    def fingerprint(self) -> str:
        """A hash that differs between objects that can behave differently."""


def _get_fingerprint(value: Fingerprinted) -> str:
    return value.fingerprint


def compute_hash(*values: object) -> str:
    """Return 16 hexadecimal digits for records, configurations, builtins and `Fingerprinted` objects."""
    encoded = msgspec.json.encode(values, order="deterministic", enc_hook=_get_fingerprint)
    return hashlib.sha256(encoded).hexdigest()[:16]


def hash_to_fraction(*values: object) -> float:
    """Map `values` to a float in [0, 1)."""
    return int(compute_hash(*values), 16) / 2**64


def derive_seed(*values: object) -> int:
    """Map `values` to a 31-bit RNG seed, which every sampler and server accepts."""
    return int(compute_hash(*values), 16) % 2**31


def shuffle_items[T](items: Iterable[T], *seed: object) -> list[T]:
    """Return `items` in an order that depends only on `seed`."""
    result = list(items)
    random.Random(compute_hash(*seed)).shuffle(result)
    return result


def sample_cyclic[T](items: Iterable[T], count: int, *seed: object) -> list[T]:
    """Sample `count` items, repeating none until all are used. An empty `items` gives an empty list."""
    order = shuffle_items(items, *seed)
    return [order[index % len(order)] for index in range(count)] if order else []
