"""A lock-free queue of control requests to the runner, with one file for each in `requests/`."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.errors import UsageError
from hpo_cli.core.events import ControlRequest
from hpo_cli.store.atomic_write import write_atomically
from hpo_cli.store.journal import to_event_fields, to_journal_record
from hpo_cli.store.run_dir import RunDirectory

_REQUEST_NAME_PATTERN = re.compile(r"\d{19}-[0-9a-f]{8}")
_MAX_REQUEST_BYTES = 1 << 20


def generate_request_name() -> str:
    """Return a name that sorts by creation time, with a random suffix against collisions between nodes."""
    return f"{time.time_ns():019}-{os.urandom(4).hex()}"


class RequestQueue:
    """The queue of `run_directory`. Any process may send; only the runner removes."""

    def __init__(self, run_directory: RunDirectory) -> None:
        self._directory = run_directory.path / "requests"
        self._run_display_path = run_directory.display_path

    def create_directory(self) -> None:
        """Create the directory. Call this before the first read, because NFS caches failed lookups."""
        with suppress_and_log(OSError):
            self._directory.mkdir(exist_ok=True)

    def send_request(self, request: ControlRequest) -> None:
        """Write `request` atomically and durably."""
        self.create_directory()
        data = json.dumps(to_journal_record(request)).encode()
        try:
            write_atomically(self._get_request_path(request.name), data, is_durable=True)
        except OSError as error:
            raise UsageError(
                f"cannot write to {self._run_display_path}: {error.strerror}; controlling a run needs write access"
            ) from None

    def read_pending_requests(self) -> list[ControlRequest]:
        """Return the queued requests, oldest first. An invalid file gives an already rejected request."""
        paths = self._directory.glob("*.json")
        names = sorted(path.stem for path in paths if _REQUEST_NAME_PATTERN.fullmatch(path.stem) and path.is_file())
        return [self._read_request(name) for name in names]

    def remove_request(self, request: ControlRequest) -> None:
        with suppress_and_log(OSError):
            self._get_request_path(request.name).unlink()

    def _read_request(self, name: str) -> ControlRequest:
        try:
            with self._get_request_path(name).open("rb") as file:
                record = TypeAdapter(dict[str, Any]).validate_json(file.read(_MAX_REQUEST_BYTES))
            field_values = to_event_fields(ControlRequest, record)
            request = TypeAdapter(ControlRequest).validate_json(json.dumps(field_values), strict=True)
        except OSError, ValueError, KeyError:
            return ControlRequest(name, "add", rejection_reason=f"requests/{name}.json cannot be read; send it again")
        request.name = name
        return request

    def _get_request_path(self, name: str) -> Path:
        return self._directory / f"{name}.json"
