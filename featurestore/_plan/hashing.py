"""Keyed hashes and permutations. Splits rest on `mix` and `derive`, so those never change."""

import hashlib
import math

import numpy as np

from featurestore._base.rows import Array, Indices

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6


def derive(*parts: object) -> np.uint64:
    """Return a key for a tuple such as `("deal", seed, epoch)`."""
    return np.uint64(hash_text("/".join(map(str, parts))))


def hash_text(text: str | bytes) -> int:
    data = text.encode() if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def mix(values: Array, key: np.uint64 | Array) -> Array:
    """Hash integers to uint64 with SplitMix64. Distinct values never collide under one key."""
    state: Array = values.astype(np.uint64)
    state *= _GOLDEN
    state += key
    state ^= state >> np.uint64(30)
    state *= np.uint64(0xBF58476D1CE4E5B9)
    state ^= state >> np.uint64(27)
    state *= np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return state


def permute(values: Indices, size: int, keys: np.uint64 | Array) -> Indices:
    """Map values through the permutation of `range(size)` that each one's key selects.

    This is a Feistel network on pairs of digits, applied again to any result past `size`. It
    needs no table, so any range of a permutation of any size costs only its own length.
    """
    if size == 1:  # The network would find its one value only after many tries.
        return np.zeros(len(values), np.int64)
    base = np.uint64(max(math.isqrt(max(size, 1) - 1) + 1, 4))
    out = values.astype(np.uint64)
    keys = np.broadcast_to(keys, out.shape)
    todo = np.arange(len(out))
    while len(todo):
        left, right = np.divmod(out[todo], base)
        key = keys[todo]
        for turn in range(_ROUNDS):
            left, right = right, (left + (mix(right + turn * base, key) >> np.uint64(1))) % base
        out[todo] = permuted = left * base + right
        todo = todo[permuted >= size]
    return out.view(np.int64)
