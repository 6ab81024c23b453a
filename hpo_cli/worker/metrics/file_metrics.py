"""Reads a trial's metric files incrementally, while the trial appends to them."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator
from itertools import takewhile

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.worker.fixes import SOURCE_KEY, Fix, FixableError
from hpo_cli.worker.job import Job
from hpo_cli.worker.metrics import formats
from hpo_cli.worker.metrics.matches import MatchFormat
from hpo_cli.worker.metrics.metric_files import WANDB, detect_format, find_metric_files, infer_metric_source
from hpo_cli.worker.metrics.records import POSITION_KEYS, Record, extract_numbers, match_record
from hpo_cli.worker.metrics.series import MetricSeries

PARSERS: dict[str | None, Callable[[str | None], formats.RecordParser]] = {
    "json": formats.JsonLinesParser,
    "tensorboard": formats.TensorBoardParser,
    WANDB: formats.WandbParser,
}
"""The parser class for each format but CSV. Its argument is the objective's name."""

_CHUNK_BYTES = 1 << 20
_FINGERPRINT_BYTES = 256
_POLL_INTERVAL_SECONDS = 0.05
_GLOB_DUTY_CYCLE = 0.02
"""The largest fraction of the time that is spent searching for new files."""


class FileTailer:
    """Parses the file at `path` incrementally, as `tail -f` reads it.

    `metric` identifies a CSV file's header, and `other_names` are the other columns that are read.
    """

    def __init__(self, path: str, metric: str | None, other_names: Collection[str] = ()) -> None:
        self._other_names = other_names
        self._path = path
        self._metric = metric
        self._reset_position()

    def _reset_position(self) -> None:
        file_format = detect_format(self._path)
        self._parser: formats.RecordParser
        if file_format == "csv":
            self._parser = formats.CsvParser(self._metric, other_names=self._other_names)
        else:
            self._parser = PARSERS[file_format](self._metric)
        self._offset = 0
        # The first and the last bytes that were read. If either changes, the file was rewritten.
        self._head = b""
        self._tail = b""
        # The file's size and modification time at `skip_existing`.
        self._skipped_size: int | None = None
        self._skipped_mtime_ns: int | None = None

    @property
    def has_hparams(self) -> bool:
        """Whether this is a TensorBoard file in which a session of the HParams plugin has been read."""
        return isinstance(self._parser, formats.TensorBoardParser) and self._parser.has_hparams

    def reset_if_rewritten(self) -> bool:
        """Return whether the file was rewritten, as Lightning does to add a column. If so, rewind to its start."""
        with suppress_and_log(OSError), open(self._path, "rb") as file:
            descriptor = file.fileno()
            file_stat = os.fstat(descriptor)
            # A deterministic trial may write exactly the bytes that were skipped, so only the time changes.
            was_replaced = file_stat.st_size == self._skipped_size and file_stat.st_mtime_ns != self._skipped_mtime_ns
            size = min(self._offset, _FINGERPRINT_BYTES)
            head = os.pread(descriptor, size, 0)
            tail = os.pread(descriptor, size, self._offset - size)
            if was_replaced or head != self._head or tail != self._tail:
                self._reset_position()
                return True
        return False

    def skip_existing(self) -> None:
        """Parse and discard the file's current records."""
        for _ in self.read_records():
            pass
        self._skipped_size = self._offset
        self._skipped_mtime_ns = os.stat(self._path).st_mtime_ns

    def read_records(self, is_complete: bool = False) -> Iterator[Record]:
        """Yield the records since the last call. With `is_complete`, also parse an unterminated last one."""
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            while chunk := os.pread(file.fileno(), _CHUNK_BYTES, self._offset):
                self._offset += len(chunk)
                self._head = (self._head + chunk[:_FINGERPRINT_BYTES])[:_FINGERPRINT_BYTES]
                self._tail = (self._tail + chunk[-_FINGERPRINT_BYTES:])[-_FINGERPRINT_BYTES:]
                yield from self._parser.parse_chunk(chunk)
        if is_complete and self._offset != self._skipped_size:
            yield from self._parser.parse_chunk(b"")


class FileMetricReader:
    """Adds reports to `series` from the metric files of `job`. It has the interface of `PrintedMetricReader`.

    With `skips_existing`, the records that the files already hold are not reports.
    """

    def __init__(
        self, series: MetricSeries, job: Job, is_own_file: Callable[[str], bool], skips_existing: bool = True
    ) -> None:
        self._is_own_file = is_own_file
        self.prefilter_substrings = [b"\0"]
        """Printed output is not used, so this matches no text."""
        self._series = series
        self._job = job
        self._tailers: dict[str, FileTailer] = {}
        self._objective_path: str | None = None
        """The file that the latest report came from."""
        self._hparams_records: dict[str, list[Record]] = {}
        """The records of each file that `add_hparams` may have written, deferred until the command has exited."""
        self._next_poll_time = 0.0
        self._next_glob_time = 0.0
        # Existing records come from an earlier trial or a copied checkpoint.
        self._add_new_files()
        for tailer in self._tailers.values() if skips_existing else ():
            tailer.skip_existing()

    def process_line(self, line: str) -> Iterator[None]:
        """Poll the files if `line` is the empty heartbeat line and a poll is due. Yield after each report."""
        if not line and time.monotonic() > self._next_poll_time:
            yield from self._poll_files(is_complete=False)
            self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS

    def flush_reports(self) -> Iterator[None]:
        """Read the remaining records after the command has exited. Yield after each report."""
        return self._poll_files(is_complete=True)

    def _add_new_files(self) -> None:
        spec = self._job.spec
        names = (spec.step_metric, *(objective.metric for objective in spec.secondary_objectives), *POSITION_KEYS)
        for path in find_metric_files(self._job):
            if path not in self._tailers:
                self._tailers[path] = FileTailer(path, self._series.metric, list(filter(None, names)))

    def _poll_files(self, is_complete: bool) -> Iterator[None]:
        start_time = time.monotonic()
        if is_complete or start_time > self._next_glob_time:
            self._add_new_files()
            self._next_glob_time = start_time + (time.monotonic() - start_time) / _GLOB_DUTY_CYCLE
        for path, tailer in self._tailers.items():
            if not self._is_own_file(path):
                continue
            if tailer.reset_if_rewritten() and path == self._objective_path:
                self._series.discard_reports()
            for record in tailer.read_records(is_complete):
                if tailer.has_hparams and self._has_enclosing_log(path):
                    self._hparams_records.setdefault(path, []).append(record)
                else:
                    yield from self._add_record(path, record)
        if is_complete:
            yield from self._add_hparams_records()

    def _add_record(self, path: str, record: Record) -> Iterator[None]:
        if match := match_record(record, self._series.metric, MatchFormat.RECORD):
            self._set_objective_path(path)
            self._series.add_matches([match])
            yield
        else:
            self._series.add_other_metrics(extract_numbers(record))

    def _has_enclosing_log(self, path: str) -> bool:
        """Return whether an earlier file of this trial is in the directory of `path` or above it."""
        earlier_paths = takewhile(path.__ne__, sorted(self._tailers, key=lambda other: (other.count(os.sep), other)))
        return any(
            path.startswith(os.path.dirname(other) + os.sep) and self._is_own_file(other) for other in earlier_paths
        )

    def _add_hparams_records(self) -> Iterator[None]:
        """Add the deferred records, except for the copy that `add_hparams` writes of an objective with a curve."""
        has_curve = self._objective_path is not None
        for path in list(self._hparams_records):
            records = self._hparams_records.pop(path)
            reports = [record for record in records if match_record(record, self._series.metric, MatchFormat.RECORD)]
            copies = reports if has_curve and len(reports) == 1 else []
            for record in records:
                if record not in copies:
                    yield from self._add_record(path, record)

    def _set_objective_path(self, path: str) -> None:
        """Record that `path` holds the objective. Raise FixableError if an unrelated file holds it too."""
        previous_path = self._objective_path or path
        self._objective_path = path
        if path == previous_path:
            return
        # TensorBoard starts a new file in the same directory whenever a writer is reopened.
        if detect_format(path) == "tensorboard" and os.path.dirname(path) == os.path.dirname(previous_path):
            return
        paths = previous_path, path
        directories = self._job.directory, self._job.spec.cwd
        sources = [infer_metric_source(file, *directories) for file in paths]
        if len(set(sources)) == 1:
            sources = [infer_metric_source(file, *directories, has_wildcards=False) for file in paths]
        names = " and ".join(os.path.relpath(file, self._job.directory) for file in paths)
        raise FixableError(
            f"`{self._series.metric}` is in both {names}",
            [Fix({SOURCE_KEY: source}) for source in sources],
            "give trial.metrics_from a pattern that matches only the one that you mean",
        )
