"""The runner's side of a pickled function or trainer: its file, and its version as an input of the trials."""

import pickle
from collections.abc import Buffer, Iterator, Sequence
from dataclasses import dataclass

from hpo_cli.core.errors import UsageError
from hpo_cli.manifest.schema import Manifest
from hpo_cli.runtime.failures import TargetError
from hpo_cli.runtime.pickled_target import BUFFER_ALIGNMENT, PickleHeader, read_header
from hpo_cli.store.atomic_write import write_atomically
from hpo_cli.store.journal import WriteError
from hpo_cli.store.run_dir import RunDirectory

CALLABLE_INPUT_KEYS = ("trial.function", "trial.trainer")
"""The names under which the journal records the digest of a pickled callable, beside those of the files."""


@dataclass(frozen=True)
class PickledCallable:
    """The contents of the file that `runtime/pickled_target.py` loads. `buffers` are views of the caller's data."""

    header: PickleHeader
    pickled_bytes: bytes = b""
    buffers: Sequence[memoryview] = ()

    def save(self, run_directory: RunDirectory) -> None:
        """Replace the file in `run_directory`. Only its owner can read it, since the callable may hold a secret."""
        try:
            write_atomically(run_directory.callable_path, self._iter_chunks(), is_durable=True, mode=0o600)
        except OSError as error:
            raise WriteError(run_directory.display_path, error) from None

    def _iter_chunks(self) -> Iterator[Buffer]:
        header_bytes = pickle.dumps(self.header._asdict())
        yield header_bytes
        yield self.pickled_bytes
        offset = len(header_bytes) + len(self.pickled_bytes)
        for buffer in self.buffers:
            padding = bytes(-offset % BUFFER_ALIGNMENT)
            yield padding
            yield buffer
            offset += len(padding) + buffer.nbytes


def fingerprint_callable(
    manifest: Manifest, run_directory: RunDirectory | None, new_callable: PickledCallable | None = None
) -> dict[str, str]:
    """Return the digest of `new_callable`, or else of the one in `run_directory`, by its input key.

    The result is empty unless the trial of `manifest` is a pickled callable. Raises UsageError if there is none to run.
    """
    if not manifest.trial.is_pickled:
        return {}
    key = f"trial.{manifest.trial.kind}"
    if new_callable:
        return {key: new_callable.header.digest}
    if run_directory is None:
        raise UsageError(f"{key}: a new run needs the callable itself; pass it to hpo_cli.run")
    try:
        header, _ = read_header(str(run_directory.callable_path), checks_version=not manifest.trial.python)
    except TargetError as error:
        raise UsageError(str(error)) from None
    return {key: header.digest}
