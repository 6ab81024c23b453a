"""Replace a file so that a reader sees either its old or its new contents."""

import os
from collections.abc import Buffer, Iterable
from pathlib import Path

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.filesystem import sync_path


def write_atomically(
    path: Path,
    data: bytes | Iterable[Buffer],
    *,
    is_durable: bool = False,
    mode: int = 0o666,
    temporary_path: Path | None = None,
) -> None:
    """Write `data` to a temporary file, and rename that to `path`. On an error, `path` is not left partial.

    Args:
        data: The contents, whole or in chunks.
        is_durable: Also sync the file and its directory, so that the write survives a power failure.
        mode: The permissions of the file, before the umask.
        temporary_path: By default a random name beside `path`, so that concurrent writers do not collide.
    """
    temporary_path = temporary_path or path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        temporary_path.touch(mode)
        with temporary_path.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
        if is_durable:
            sync_path(temporary_path)
        temporary_path.replace(path)
    except BaseException:
        with suppress_and_log(OSError):
            temporary_path.unlink()
        raise
    if is_durable:
        sync_path(path.parent)
