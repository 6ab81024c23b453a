"""The calls that a worker makes on a function or trainer. Arguments and results are built-in types."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from .reports import encode_report
from .seeding import get_seeder
from .target_import import import_target

_TRAINER_METHODS = ("train", "save", "load", "test")


class TargetSession:
    """Holds the imported target, and the iterator or trainer of the current trial.

    Args:
        reference: The target's `file:name` or `module:name`.
        base_directory: The directory that `reference` is relative to.
        import_seed: Seeds the import, so that data which it generates is the same in every process.
        metric: The name of the objective, if it has one.
    """

    def __init__(self, reference: str, base_directory: str, import_seed: int, metric: str | None) -> None:
        self.reference = reference
        self.base_directory = base_directory
        self.seeder = get_seeder()
        self._import_seed = import_seed
        self._metric = metric
        self._target: Any = None
        self._import_error: BaseException | None = None
        self._iterator: Iterator[Any] = iter(())
        self._trainer: Any = None

    def import_target(self) -> None:
        """Import the target, unless that has been done. If it failed, raise the same error again."""
        if self._import_error:
            raise self._import_error
        if self._target is None:
            self.seeder.set_seed(self._import_seed)
            try:
                self._target = import_target(self.reference, self.base_directory)
            except BaseException as error:
                self._import_error = error
                raise
            finally:
                self.seeder.set_seed(None)

    def call_function(self, params: dict[str, Any], seed: int) -> Any:
        """Return the function's report, or None if it returned an iterator for `iter_reports`."""
        self.seeder.set_seed(seed)
        result = self._target(params)
        if not isinstance(result, Iterator):
            return encode_report(result, self._metric)
        self._iterator = result
        return None

    def iter_reports(self, max_count: int | None) -> Iterator[Any]:
        """Yield up to `max_count` more reports of the function."""
        for report in itertools.islice(self._iterator, max_count):
            yield encode_report(report, self._metric)

    def list_missing_methods(self) -> tuple[str, list[str]]:
        """Return the trainer's name, and the methods that it lacks. None are known to be missing from a factory."""
        if not isinstance(self._target, type):
            return "", []
        return self._target.__name__, [name for name in _TRAINER_METHODS if not hasattr(self._target, name)]

    def create_trainer(self, params: dict[str, Any], seed: int) -> list[str]:
        """Instantiate the trainer, and return the names of the protocol's methods that it has."""
        self.seeder.set_seed(seed)
        self._trainer = self._target(params)
        return [name for name in _TRAINER_METHODS if hasattr(self._trainer, name)]

    def load_checkpoint(self, directory: str, seed: int) -> None:
        self._trainer.load(Path(directory))
        self.seeder.set_seed(seed)  # `load` may have restored the parent's random state, which clones would share.

    def train_steps(self, params: dict[str, Any], steps: int) -> Any:
        return encode_report(self._trainer.train(params, steps), self._metric)

    def save_checkpoint(self, directory: str) -> None:
        self._trainer.save(Path(directory))

    def test_trainer(self) -> Any:
        return encode_report(self._trainer.test(), self._metric)

    def end_trial(self) -> None:
        """Close the function's generator, which runs its `finally` blocks, and release the trainer."""
        iterator = self._iterator
        self._iterator = iter(())
        self._trainer = None
        try:
            if isinstance(iterator, Generator):
                iterator.close()
        finally:
            self.seeder.set_seed(None)
            torch = sys.modules.get("torch")
            if hasattr(torch, "cuda") and torch.cuda.is_initialized():  # type: ignore[union-attr]
                torch.cuda.empty_cache()  # type: ignore[union-attr]
