"""Insert trial records into the tables of an MLflow SQLite store.

MLflow's client commits about twenty transactions for each run, so these rows are written directly, in one.
"""

import hashlib
import itertools
import math
import re
import sqlite3
import time
import uuid
from collections.abc import Iterable
from typing import Any

from hpo_cli.core.formatting import format_value
from hpo_cli.report.trackers.records import Point, TrialRecord

_RUN_STATUS = {"completed": "FINISHED", "stopped": "KILLED", "failed": "FAILED", "unfinished": "RUNNING"}
_DIGEST_TAG = "hpo.digest"
_METRIC_COLUMNS = "key, step, timestamp, value, is_nan, run_uuid"
# MLflow's limits. A key must also be a normalized relative path.
_INVALID_KEY_PATTERN = re.compile(r"[^/\w.\- :]|(?<![^/])\.+|(?<![^/])/|/\Z")
_MAX_KEY_LENGTH = 240
_MAX_VALUE_LENGTH = 6000


class ExperimentWriter:
    """Writes the MLflow runs of the experiment `experiment_id`, whose artifacts belong under `artifact_uri`."""

    def __init__(self, connection: sqlite3.Connection, experiment_id: int, artifact_uri: str) -> None:
        self._connection = connection
        self._experiment_id = experiment_id
        self._artifact_uri = artifact_uri
        self._key_by_name: dict[str, str] = {}

    def synchronize_runs(self, records: Iterable[TrialRecord]) -> None:
        """Add a run for each of `records` that has none, and mark the other exported runs as deleted."""
        query = """
            SELECT value, run_uuid FROM runs JOIN tags USING (run_uuid)
            WHERE experiment_id = ? AND lifecycle_stage = 'active' AND key = ?
        """
        stale_id_by_digest = dict(self._connection.execute(query, (self._experiment_id, _DIGEST_TAG)).fetchall())
        for record in records:
            for name in (*record.params, *record.curves):  # A key must not depend on which records are skipped.
                self._assign_key(name)
            digest = hashlib.sha256(repr(record).encode()).hexdigest()[:16]
            if stale_id_by_digest.pop(digest, None) is None:
                self._insert_run(record, digest)
        self._connection.executemany(
            "UPDATE runs SET lifecycle_stage = 'deleted', deleted_time = ? WHERE run_uuid = ?",
            [(_to_milliseconds(time.time()), run_uuid) for run_uuid in stale_id_by_digest.values()],
        )

    def _assign_key(self, name: str) -> None:
        """Give `name` a key: with its invalid characters replaced by `_`, and a number appended if that is taken."""
        if name not in self._key_by_name:
            stem = _INVALID_KEY_PATTERN.sub("_", name[:_MAX_KEY_LENGTH]) or "_"
            candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            self._key_by_name[name] = next(key for key in candidates if key not in self._key_by_name.values())

    def _insert_run(self, record: TrialRecord, digest: str) -> None:
        run_uuid = uuid.uuid4().hex
        run_row = {
            "run_uuid": run_uuid,
            "experiment_id": self._experiment_id,
            "name": record.name,
            "status": _RUN_STATUS[record.status],
            "start_time": _to_milliseconds(record.start_timestamp),
            "end_time": record.end_timestamp and _to_milliseconds(record.end_timestamp),
            "lifecycle_stage": "active",
            "artifact_uri": f"{self._artifact_uri}/{run_uuid}/artifacts",
            "source_type": "UNKNOWN",
            "user_id": "unknown",
        }
        self._insert_rows("runs", ", ".join(run_row), [tuple(run_row.values())])

        tags = record.tags | {"mlflow.runName": record.name, _DIGEST_TAG: digest}
        if record.error:
            tags["hpo.error"] = record.error
        params = {self._key_by_name[name]: value for name, value in record.params.items()}
        for table, values in (("tags", tags), ("params", params)):
            rows = [(key, format_value(value)[:_MAX_VALUE_LENGTH], run_uuid) for key, value in values.items()]
            self._insert_rows(table, "key, value, run_uuid", rows)

        for name, points in record.curves.items():
            metric_rows = {(self._key_by_name[name], *_encode_point(point), run_uuid) for point in points}
            self._insert_rows("metrics", _METRIC_COLUMNS, metric_rows)
            # MLflow's latest value is the greatest by step, then by timestamp, then by value.
            self._insert_rows("latest_metrics", _METRIC_COLUMNS, [max(metric_rows)])

    def _insert_rows(self, table: str, columns: str, rows: Iterable[tuple[Any, ...]]) -> None:
        """Insert `rows` into the comma-separated `columns` of `table`."""
        placeholders = ", ".join("?" for _ in columns.split(","))
        self._connection.executemany(f"INSERT INTO {table} ({columns}) VALUES ({placeholders})", rows)


def _encode_point(point: Point) -> tuple[int, int, float, bool]:
    """Return the `step`, `timestamp`, `value` and `is_nan` columns of `point`."""
    is_nan = math.isnan(point.value)
    return point.step, _to_milliseconds(point.timestamp), 0.0 if is_nan else point.value, is_nan


def _to_milliseconds(timestamp: float) -> int:
    return round(1000 * timestamp)
