"""Fingerprints of the credentials that a run's trials inherited from the environment.

A trial may print one to its log. The fingerprints let a later process, whose environment lacks the credential,
recognize it there. Since a weak password could be guessed from its fingerprint, only the owner can read the file.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from hpo_cli.core.secret_detection import find_inherited_secrets
from hpo_cli.core.secrets import list_spellings
from hpo_cli.store.atomic_write import write_atomically

_DIGEST_BYTES = 5


class Fingerprint(NamedTuple):
    """Identifies one spelling of a secret. `length` and `byte_sum` select the few substrings that are worth hashing."""

    length: int
    byte_sum: int
    salt: str
    digest: str

    def matches_bytes(self, data: bytes) -> bool:
        return _compute_digest(data, self.salt) == self.digest


def _compute_digest(data: bytes, salt: str) -> str:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES, salt=bytes.fromhex(salt)).hexdigest()


def read_fingerprints(path: Path) -> list[Fingerprint] | None:
    """Return the fingerprints in `path`, which need not exist, or None if it is unreadable or corrupt."""
    try:
        return [Fingerprint(*fields) for fields in json.loads(path.read_bytes())]
    except FileNotFoundError:
        return []
    except OSError, ValueError, TypeError:
        return None


def record_fingerprints(path: Path) -> None:
    """Atomically add the credentials in this process's environment to the fingerprints in `path`."""
    fingerprints = read_fingerprints(path)
    if fingerprints is None:  # Replacing the file would expose the secrets of earlier launches.
        return
    previous_count = len(fingerprints)
    for secret in find_inherited_secrets(os.environ):
        for data in map(os.fsencode, list_spellings(secret)):
            if not any(fingerprint.matches_bytes(data) for fingerprint in fingerprints):
                salt = os.urandom(hashlib.blake2b.SALT_SIZE).hex()
                fingerprints.append(Fingerprint(len(data), sum(data), salt, _compute_digest(data, salt)))
    if len(fingerprints) > previous_count:
        write_atomically(path, json.dumps(fingerprints).encode(), is_durable=True, mode=0o600)


def find_fingerprinted_secrets(data: bytes, fingerprints: list[Fingerprint]) -> set[str]:
    """Return the substrings of `data` that match one of `fingerprints`."""
    import numpy as np

    prefix_sums = np.cumsum(np.frombuffer(b"\0" + data, np.uint8), dtype=np.int64)
    secrets: set[str] = set()
    for fingerprint in fingerprints:
        length = fingerprint.length
        offsets = np.flatnonzero(prefix_sums[length:] - prefix_sums[:-length] == fingerprint.byte_sum)
        candidates = {data[offset : offset + length] for offset in offsets.tolist()}
        secrets.update(map(os.fsdecode, filter(fingerprint.matches_bytes, candidates)))
    return secrets
