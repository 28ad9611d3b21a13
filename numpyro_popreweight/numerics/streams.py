"""Random streams that depend on a key and a name alone."""

import hashlib
import numbers

import jax
import numpy as np

from ..errors import InputError

RngKey = int | jax.Array


def seed_of(rng_key: RngKey) -> tuple[int, ...]:
    """The words of an int or a JAX key. ``1`` and ``jax.random.key(1)`` give the same."""
    if isinstance(rng_key, numbers.Integral):
        return divmod(int(rng_key) % 2**64, 2**32)
    try:
        return tuple(map(int, np.asarray(jax.random.key_data(rng_key))))
    except TypeError as error:
        raise InputError(f"rng_key must be an int or one JAX key, not {rng_key!r}.") from error


def stream(seed: tuple[int, ...], purpose: str, name: str = "") -> np.random.Generator:
    """A generator of its own for each purpose and event."""
    return np.random.default_rng(int.from_bytes(hashlib.sha256(repr((seed, purpose, name)).encode()).digest()))
