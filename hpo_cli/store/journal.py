"""The journal: an append-only file of checksummed JSON lines, with one writer and lock-free readers."""

import contextlib
import fcntl
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from hpo_cli.core import events
from hpo_cli.core.errors import HpoError, UsageError
from hpo_cli.core.events import Event, HistoryPatch
from hpo_cli.core.filesystem import sync_file
from hpo_cli.store.upgrade import JournalUpgrader

FORMAT_VERSION = 3
LAUNCH_LINE_PREFIX = b'{"event":"run","format":'
"""The start of each launch's first line, in this format and every later one."""
_FORMAT_VERSION_PATTERN = re.compile(re.escape(LAUNCH_LINE_PREFIX) + rb"(\d{1,9}),")
_CHECKSUM_SUFFIX = b',"crc":"%08x"}\n'
_CHECKSUM_SUFFIX_BYTES = len(_CHECKSUM_SUFFIX % 0)
_SCAN_CHUNK_BYTES = 1 << 16

_EVENT_TYPE_BY_NAME: dict[str, type[Event]] = {
    "run": events.RunLaunched,
    "suggest": events.TrialSuggested,
    "start": events.TrialStarted,
    "report": events.MetricsReported,
    "end": events.TrialEnded,
    "revalue": events.TrialsRevalued,
    "retry": events.TrialRetried,
    "import": events.SourceTaskImported,
    "version": events.SourceVersionAdded,
    "edit": events.SourcesEdited,
    "request": events.ControlRequest,
    "notice": events.WarningLogged,
    "tick": events.Heartbeat,
    "gpus": events.GpuUsageMeasured,
    "stop": events.RunEnded,
}
_JOURNAL_KEYS = {
    "trial_id": "trial",
    "number": "candidate",
    "trial_number": "candidate",
    "state": "status",
    "sampler_options": "options",
    "sampler_state": "memo",
    "manifest_location": "base",
    "source_digests": "sources",
    "source_version_id": "code",
    "source_task": "source",
    "previous_winner": "earlier_winner",
    "request_name": "request",
    "reset_mode": "earlier",
    "has_checkpoint": "checkpoint",
    "launch_count": "launch",
    "rejection_reason": "refusal",
    "rerun_ids": "rerun",
}
"""The journal's key for each event field that has another name. The keys are public."""


def _get_field_defaults(event_type: type[Event]) -> dict[str, Any]:
    """Return each field's default or MISSING, in journal order: keyword-only fields, such as the id, first."""
    ordered_fields = sorted(fields(event_type), key=lambda field: not field.kw_only)
    return {field.name: field.default for field in ordered_fields}


_NAME_BY_EVENT_TYPE = {event_type: name for name, event_type in _EVENT_TYPE_BY_NAME.items()}
_DEFAULT_BY_FIELD = {event_type: _get_field_defaults(event_type) for event_type in _NAME_BY_EVENT_TYPE}
_KEY_BY_FIELD = {
    event_type: {name: _JOURNAL_KEYS.get(name, name) for name in defaults}
    for event_type, defaults in _DEFAULT_BY_FIELD.items()
}
_KEY_BY_FIELD[events.ControlRequest]["params"] = "setting"
_FIELD_BY_KEY = {event_type: {key: name for name, key in keys.items()} for event_type, keys in _KEY_BY_FIELD.items()}
_encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_decode_json = json.JSONDecoder().raw_decode


class WriteError(HpoError):
    """Writing to `destination` failed with `error`. The run can be continued once that is fixed."""

    def __init__(self, destination: object, error: OSError) -> None:
        super().__init__(
            f"cannot write to {destination}: {error.strerror}. Nothing recorded is lost; "
            "free some disk space or fix the cause, then continue the run."
        )


def encode_event(event: Event) -> bytes:
    """Serialize `event` as one line that omits default values and ends with a CRC-32 of its other bytes."""
    event_type = type(event)
    key_by_field = _KEY_BY_FIELD[event_type]
    record: dict[str, Any] = {"event": _NAME_BY_EVENT_TYPE[event_type]}
    for name, default in _DEFAULT_BY_FIELD[event_type].items():
        value = getattr(event, name)
        if default is MISSING or value != default:
            record[key_by_field[name]] = value
    try:
        text = _encode_json(record)
    except ValueError:
        text = _encode_json(_quote_non_finite_floats(record))
    body = text[:-1].encode()  # The checksum suffix supplies the closing brace.
    return body + _CHECKSUM_SUFFIX % zlib.crc32(body)


def to_event_fields(event_type: type[Event], record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` keyed by the field names of `event_type`. Raises KeyError for an unknown key."""
    field_by_key = _FIELD_BY_KEY[event_type]
    return {field_by_key[key]: value for key, value in record.items()}


def to_journal_record(event: Event) -> dict[str, Any]:
    """Return every field of `event` under its journal key."""
    return {key: getattr(event, name) for name, key in _KEY_BY_FIELD[type(event)].items()}


def _quote_non_finite_floats(value: Any) -> Any:
    """Recursively replace NaN and infinities in `value` by strings, since JSON cannot represent them."""
    if isinstance(value, dict):
        return {key: _quote_non_finite_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_quote_non_finite_floats(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def read_events(path: Path) -> Iterator[tuple[int, Event]]:
    """Yield the line number and event of each line in `path`. An incomplete last line is ignored."""
    return JournalReader(path).read_new_events()


def build_corruption_error(path: Path, line_number: int, reason: object) -> UsageError:
    hint = "restore the file, or keep a copy and delete this line and all after it; those trials will run again"
    return UsageError(f"{path}:{line_number}: the journal is corrupt at line {line_number} ({reason}); {hint}")


class JournalReader:
    """An incremental reader, which keeps its offset so that it can follow a growing journal."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._line_number = 0
        self._format_version = FORMAT_VERSION
        self._upgrader = JournalUpgrader()

    def read_new_events(self) -> Iterator[tuple[int, Event]]:
        """Yield the line number and event of each complete line written since the last call."""
        # NFS guarantees that another node's writes are visible only after the file is reopened.
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if version_match := _FORMAT_VERSION_PATTERN.match(line):
                    self._format_version = int(version_match[1])
                if self._format_version > FORMAT_VERSION:
                    raise UsageError(
                        f"{self._path} is in format {self._format_version}, from a newer hpo; upgrade hpo to open it"
                    )
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                self._line_number += 1
                if line.endswith(b"\r\n"):
                    line = line[:-2] + b"\n"
                event, patch = self._decode_line(line)
                yield self._line_number, event
                if patch:
                    yield self._line_number, patch

    def _decode_line(self, line: bytes) -> tuple[Event, HistoryPatch | None]:
        """Return the event in `line`, and the patch that follows it if its format needs one."""
        body = line[:-_CHECKSUM_SUFFIX_BYTES]
        if line[-_CHECKSUM_SUFFIX_BYTES:] != _CHECKSUM_SUFFIX % zlib.crc32(body):
            raise build_corruption_error(self._path, self._line_number, "its checksum does not match")
        record, _ = _decode_json(body.decode() + "}")
        patch = None
        try:
            if self._format_version < FORMAT_VERSION:
                record, patch = self._upgrader.upgrade_record(record, self._format_version)
            event_type = _EVENT_TYPE_BY_NAME[record.pop("event")]
            return event_type(**to_event_fields(event_type, record)), patch
        except (LookupError, TypeError, ValueError) as error:
            if self._format_version < FORMAT_VERSION:
                reason = f"a line is missing or repeated: {error}"
                raise build_corruption_error(self._path, self._line_number, reason) from None
            # The checksum is valid, so some version of hpo wrote this unknown event or key.
            location = f"{self._path}:{self._line_number}"
            raise UsageError(f"{location}: this is from a newer hpo; upgrade hpo to open it") from None


class JournalWriter:
    """Appends events. They survive a kill once `append` returns, and a power failure once `sync` does."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._may_have_partial_line = True
        self.has_unsynced_writes = False
        try:
            self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise WriteError(path, error) from None

    def try_lock(self, should_block: bool = False) -> bool:
        """Return whether the file could be locked. The kernel releases the lock when its last holder exits."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX if should_block else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise UsageError(f"cannot lock {self._path}: {error.strerror}; use --run-dir on another disk") from None
        return True

    def append(self, events: Iterable[Event]) -> None:
        """Write `events`, after removing any partial line that an interrupted write left."""
        unwritten_bytes = b"".join(map(encode_event, events))
        try:
            if self._may_have_partial_line:
                self._truncate_partial_line()
            self._may_have_partial_line = True
            while unwritten_bytes:
                written_count = os.write(self.descriptor, unwritten_bytes)
                unwritten_bytes = unwritten_bytes[written_count:]
        except OSError as error:
            raise WriteError(self._path, error) from None
        self._may_have_partial_line = False
        self.has_unsynced_writes = True

    def sync(self) -> None:
        try:
            if self.has_unsynced_writes:
                sync_file(self.descriptor)
        except OSError as error:
            raise WriteError(self._path, error) from None
        self.has_unsynced_writes = False

    def close(self) -> None:
        with contextlib.suppress(WriteError):
            self.sync()
        os.close(self.descriptor)

    def _truncate_partial_line(self) -> None:
        """Truncate the file after its last newline, which is found by scanning backwards."""
        end = os.fstat(self.descriptor).st_size
        while end:
            start = max(0, end - _SCAN_CHUNK_BYTES)
            newline_index = os.pread(self.descriptor, end - start, start).rfind(b"\n")
            if newline_index >= 0:
                end = start + newline_index + 1
                break
            end = start
        os.ftruncate(self.descriptor, end)
