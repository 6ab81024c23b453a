"""Derive all randomness from the run's seed and a stable key, so that a resumed run reproduces it."""

import zlib
from enum import IntEnum

import numpy as np

SEED_LIMIT = 2**31
# SEED_LIMIT over the golden ratio. It is odd, so multiplication by it is a bijection modulo SEED_LIMIT.
_SEED_MULTIPLIER = 0x4F1BBCDD


class RandomStream(IntEnum):
    """The purpose of a generator. Changing these values would change the decisions of saved runs."""

    DESIGN = 0
    SUGGEST = 1
    SELECT = 2
    MUTATE = 3
    ANALYSIS = 4


def create_rng(seed: int, stream: RandomStream, index: int = 0) -> np.random.Generator:
    """Create the independent generator for `stream` and `index` in the run with `seed`."""
    # The key has a fixed length, because numpy treats the seeds [1] and [1, 0] as equal.
    return np.random.default_rng([int(stream), index, seed >> 32, seed & 0xFFFFFFFF])


def derive_trial_seed(seed: int, index: int) -> int:
    """Return a seed below `SEED_LIMIT` that is distinct for each `index` in the run with `seed`."""
    return (zlib.crc32(str(seed).encode()) + index * _SEED_MULTIPLIER) % SEED_LIMIT


def derive_search_seed(seed: int, trial_number: int, repeat_count: int) -> int:
    """Return the seed of the first repeat of search trial `trial_number`.

    With a `repeat_count` above 1, all configurations share their seeds (common random numbers).
    """
    return derive_trial_seed(seed, 0 if repeat_count > 1 else trial_number)


def derive_rerun_seed(seed: int, repeat: int) -> int:
    """Return the seed of rerun number `repeat`, which differs from every search trial's seed."""
    return derive_trial_seed(seed, -1 - repeat)
