"""Signs and verifies saved manifests. A run directory specifies code to execute, so it needs a script's trust."""

import contextlib
import hmac
import json
import os
import stat
import tempfile
from pathlib import Path
from typing import Any

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.filesystem import get_state_directory
from hpo_cli.store.run_dir import Run
from hpo_cli.store.upgrade import is_trusted_without_signature

_KEY_BYTES = 32


def sign_manifest(manifest: dict[str, Any]) -> str | None:
    """Return the HMAC-SHA256 of `manifest` under this user's secret key, or None if no key can be stored or read.

    If the state directory is read-only, as in many containers, the key is kept in the temporary directory.
    """
    key = _load_key(Path(get_state_directory(), "key")) or _load_temporary_key()
    return hmac.digest(key, json.dumps(manifest).encode(), "sha256").hex() if key else None


def _load_key(key_path: Path) -> bytes | None:
    """Return the key in `key_path`, creating it if it is missing, or None if that fails or it is truncated."""
    with suppress_and_log(OSError):
        if not key_path.exists():
            _create_key(key_path)
        key = key_path.read_bytes()
        return key if len(key) == _KEY_BYTES else None
    return None


def _load_temporary_key() -> bytes | None:
    """Return the key in this user's directory under the temporary directory, unless others can access that."""
    with suppress_and_log(OSError):
        key_directory = Path(tempfile.gettempdir(), f"hpo-key-{os.getuid()}")
        key_directory.mkdir(0o700, exist_ok=True)
        status = key_directory.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            return _load_key(key_directory / "key")
    return None


def _create_key(key_path: Path) -> None:
    """Atomically create a random key that only this user can read. If processes race, the first one's key is kept."""
    key_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = key_path.with_name(f"key.{os.getpid()}")
    temporary_path.touch(0o600)
    temporary_path.write_bytes(os.urandom(_KEY_BYTES))
    with contextlib.suppress(FileExistsError):
        os.link(temporary_path, key_path)
    temporary_path.unlink()


def is_trusted(run: Run) -> bool:
    """Return whether this user owns the journal of `run` and signed the manifest of its last launch."""
    launch = run.history.launches[-1]
    journal_path = run.directory.journal_path
    if journal_path.exists() and journal_path.stat().st_uid != os.getuid():
        return False
    if launch.signature is None:
        return is_trusted_without_signature(launch)
    return launch.signature == sign_manifest(launch.manifest)
