"""Keeps random number generators in a forked trial as they would be in a new interpreter."""

from __future__ import annotations

import contextlib
import gc
import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any

_MAX_DRAWN_WORDS = 2000
_random_module: Any = random


class UnseededGenerators:
    """The generators that imports created without a seed. Every child would inherit the same state."""

    def __init__(self) -> None:
        self._python_generators: weakref.WeakSet[random.Random] = weakref.WeakSet()
        self._bit_generators: list[Any] = []
        self._entropy_values: set[int] = set()

    @contextlib.contextmanager
    def record_creations(self) -> Iterator[None]:
        """Record the generators that the block seeds from the operating system. It must not call `gc.freeze`."""
        original_seed = random.Random.seed
        read_entropy = _random_module._urandom
        initial_entropy_count = len(self._entropy_values)

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            if a is None:
                self._python_generators.add(generator)
            else:
                self._python_generators.discard(generator)
            original_seed(generator, a, version)

        def record_entropy(byte_count: int) -> bytes:
            data: bytes = read_entropy(byte_count)  # numpy's SeedSequence gets here through `secrets.randbits`.
            self._entropy_values.add(int.from_bytes(data, "big"))
            return data

        _random_module.Random.seed = seed
        _random_module._urandom = record_entropy
        try:
            yield
        finally:
            _random_module.Random.seed = original_seed
            _random_module._urandom = read_entropy
        if len(self._entropy_values) > initial_entropy_count and "numpy.random" in sys.modules:
            base_class = getattr(sys.modules["numpy.random"], "BitGenerator", ())
            self._bit_generators += [value for value in gc.get_objects() if issubclass(type(value), base_class)]

    def reseed(self) -> None:
        """Seed each generator from the operating system again. Python itself does so for the `random` module."""
        for generator in self._python_generators:
            generator.seed()
        for bit_generator in self._bit_generators:
            entropy = getattr(bit_generator._seed_seq, "entropy", None)
            if isinstance(entropy, int) and entropy in self._entropy_values:
                bit_generator.__init__()
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()


class RandomDraws:
    """The draws that one import made from the `random` module, which advance a seeded script's stream."""

    def __init__(self) -> None:
        self._draws: list[int | None] = []
        """In order, the bound of each draw by rejection sampling, and None for each other 32-bit word."""
        self.is_replayable = True
        """False if the import seeded the generator."""

    @contextlib.contextmanager
    def record_draws(self) -> Iterator[None]:
        generator = _random_module._inst
        draw_below = generator._randbelow
        state = generator.getstate()

        def record_bounded_draw(bound: int) -> int:
            nonlocal state
            self._record_words(state)
            value: int = draw_below(bound)
            self._draws.append(bound)
            state = generator.getstate()
            return value

        generator._randbelow = record_bounded_draw
        try:
            yield
        finally:
            del generator._randbelow
            self._record_words(state)

    def replay(self) -> None:
        for bound in self._draws:
            if bound is None:
                random.getrandbits(32)
            else:
                random.randrange(bound)

    def _record_words(self, initial_state: tuple[Any, ...]) -> None:
        """Record the words that lead from `initial_state` to the current state."""
        current_state = random.getstate()
        generator = random.Random(0)
        generator.setstate(initial_state)
        for word_count in range(_MAX_DRAWN_WORDS):
            if generator.getstate() == current_state:
                self._draws += [None] * word_count
                return
            generator.getrandbits(32)
        self.is_replayable = False
