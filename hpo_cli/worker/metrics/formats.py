"""Incremental parsers for metric files: CSV, JSON, TensorBoard and wandb."""

import codecs
import csv
import json
import re
import struct
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Protocol

from hpo_cli.worker.errors import ManifestMismatchError
from hpo_cli.worker.metrics.matches import parse_metric_name
from hpo_cli.worker.metrics.numbers import parse_number
from hpo_cli.worker.metrics.records import Record, flatten_record, parse_json_record

_DEFAULT_FILE_LABEL = "trial.metrics_from"
_MAX_JSON_DOCUMENT_CHARS = 1 << 24
_DECIMAL_COMMA_PATTERN = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+),\d+(?:[eE][-+]?\d+)?\Z")
_GROUPED_BY_POINT_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}\Z")
_GROUPED_BY_COMMA_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}\Z")


class RecordParser(Protocol):
    def parse_chunk(self, chunk: bytes) -> Iterator[Record]:
        """Yield the records that `chunk`, the file's next bytes, completes. An empty chunk marks the end of file."""


class _LineDecoder:
    """Decodes UTF-8 chunks to non-blank lines. `file_label` names the file in errors."""

    def __init__(self, file_label: str = _DEFAULT_FILE_LABEL) -> None:
        self._file_label = file_label
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
        self._partial_line = ""

    def decode_lines(self, chunk: bytes) -> list[str]:
        text = self._partial_line + (self._decoder.decode(chunk) if chunk else "\n")
        if "\0" in text[:100]:
            raise ManifestMismatchError(f"{self._file_label} is not UTF-8 text; write or save it as that")
        *lines, self._partial_line = re.split("[\r\n]", text)
        return [line for line in lines if line.strip()]


class CsvParser:
    """Parses comma-, semicolon- or tab-separated rows. Empty cells are omitted from the records.

    Args:
        metric: The header is the first line that has this column. If None, it is the first line without a number.
        file_label: Names the file in errors.
        ignore_case: Whether to convert the column names to lower case.
        other_names: The other columns that are read, or None if any may be. A column whose name differs from one of
            these or from `metric` only in case is given that name.
    """

    def __init__(
        self,
        metric: str | None,
        file_label: str = _DEFAULT_FILE_LABEL,
        ignore_case: bool = False,
        other_names: Collection[str] | None = None,
    ) -> None:
        self._metric = metric.lower() if metric and ignore_case else metric
        self._metric_names = [self._metric, parse_metric_name(self._metric)[1]] if self._metric else []
        self._read_names = None if other_names is None else [*self._metric_names, *other_names]
        self._header_cells: list[str] = []
        self._decimal_comma_cell: str | None = None
        self._ambiguous_cell: str | None = None
        """The first number in a read column that is a thousand times larger if points group its digits."""
        self._file_label = file_label
        self._ignore_case = ignore_case
        self._line_decoder = _LineDecoder(file_label)
        self._columns: list[str] = []
        self._delimiter = ","

    def parse_chunk(self, chunk: bytes) -> Iterator[Record]:
        lines = iter(self._line_decoder.decode_lines(chunk))
        while not self._columns and (line := next(lines, None)):
            self._detect_header(line)
        # One reader takes all the lines, because a quoted cell, such as a failed trial's error, may span several.
        for row in csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True):
            cells = [cell.strip() for cell in row]
            if any(cells[len(self._columns) :]):
                raise ManifestMismatchError(f"a row of {self._file_label} has more cells than its header: {row[:12]}")
            self._check_decimal_separator(cells)
            if cells != self._header_cells:  # A script that appends to the file may repeat the header.
                yield {
                    column: self._normalize_decimal_comma(cell)
                    for column, cell in zip(self._columns, cells, strict=False)
                    if cell
                }

    def _detect_header(self, line: str) -> None:
        """Infer the delimiter from `line`, and take its cells as the column names if it is the header."""
        self._delimiter = max(",;\t", key=line.count)
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=self._delimiter, skipinitialspace=True))]
        columns = [cell.lower() for cell in cells] if self._ignore_case else cells
        known_names = self._read_names or self._metric_names
        name_by_lower_case = {name.lower(): name for name in reversed(known_names) if name not in columns}
        columns = [
            column if column in known_names else name_by_lower_case.get(column.lower(), column) for column in columns
        ]
        if self._metric is None:
            is_header = all(parse_number(cell) is None for cell in cells)
        else:
            is_header = any(name in columns for name in self._metric_names)
            if columns.count(self._metric) > 1:
                raise ManifestMismatchError(
                    f"{self._file_label} has two columns named {self._metric}; give each its own name"
                )
        if is_header:
            self._header_cells = cells
            self._columns = columns

    def _check_decimal_separator(self, cells: list[str]) -> None:
        """Raise ManifestMismatchError once the file has both a decimal comma and a number such as `1.200`."""
        for column, cell in zip(self._columns, cells, strict=False):
            if "," in cell and _DECIMAL_COMMA_PATTERN.match(cell):
                if self._delimiter == ";" or not _GROUPED_BY_COMMA_PATTERN.match(cell):
                    self._decimal_comma_cell = self._decimal_comma_cell or cell
            elif self._ambiguous_cell is None and _GROUPED_BY_POINT_PATTERN.match(cell):
                is_read = self._metric is not None and (self._read_names is None or column in self._read_names)
                self._ambiguous_cell = cell if is_read else None
        if self._ambiguous_cell and self._decimal_comma_cell:
            cell = self._ambiguous_cell
            raise ManifestMismatchError(
                f"{self._file_label} has {cell} beside decimal commas such as {self._decimal_comma_cell}, so it is "
                f"ambiguous; write it as {cell.replace('.', '')} or as {cell.replace('.', ',')}"
            )

    def _normalize_decimal_comma(self, cell: str) -> str:
        """Convert `0,5` to `0.5`. Spreadsheets delimit with semicolons in locales that have a decimal comma."""
        if self._delimiter == ";" and _DECIMAL_COMMA_PATTERN.match(cell):
            return cell.replace(".", "").replace(",", ".")
        return cell


class JsonLinesParser:
    """Parses one JSON object per line, or else one JSON document that is an object or a list of objects."""

    def __init__(self, metric: str | None) -> None:
        self._line_decoder = _LineDecoder()
        self._unparsed_lines: list[str] = []
        self._unparsed_chars = 0

    def parse_chunk(self, chunk: bytes) -> Iterator[Record]:
        for line in self._line_decoder.decode_lines(chunk):
            is_in_document = self._unparsed_lines and self._unparsed_lines[0].strip() in ("[", "{")
            if not is_in_document and (record := parse_json_record(line.strip())):
                yield flatten_record(record)
            elif self._unparsed_chars < _MAX_JSON_DOCUMENT_CHARS:
                self._unparsed_lines.append(line)
                self._unparsed_chars += len(line)
        if self._unparsed_lines and not chunk:
            yield from self._parse_document()

    def _parse_document(self) -> Iterator[Record]:
        """Parse the buffered lines as one document. If that fails, raise for any that starts like an object."""
        try:
            document = json.loads("\n".join(self._unparsed_lines))
        except ValueError, RecursionError:
            for line in self._unparsed_lines:
                if line.lstrip().startswith("{"):
                    raise ManifestMismatchError(
                        f"trial.metrics_from holds a line that is not JSON: {line[:100]}"
                    ) from None
            return
        for item in document if isinstance(document, list) else [document]:
            if isinstance(item, dict):
                yield flatten_record(item)


class TensorBoardParser:
    """Parses the scalars in a TFRecord event file.

    TensorBoard's own reader is not used, because it verifies checksums in pure Python, at about 1 MB/s.
    """

    # A record is an 8-byte length, the length's checksum, an event, and the event's checksum.
    _HEADER_BYTES = 12
    _FOOTER_BYTES = 4

    def __init__(self, metric: str | None) -> None:
        self._buffer = b""
        self.has_hparams = False
        """Whether the file has ended a session of the HParams plugin, as `add_hparams` does before its scalars."""

    def parse_chunk(self, chunk: bytes) -> Iterator[Record]:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray

        data = self._buffer + chunk
        offset = 0
        while offset + self._HEADER_BYTES <= len(data):
            (length,) = struct.unpack_from("<Q", data, offset)
            event_start = offset + self._HEADER_BYTES
            event_end = event_start + length
            if event_end + self._FOOTER_BYTES > len(data):
                break
            event = Event.FromString(data[event_start:event_end])
            offset = event_end + self._FOOTER_BYTES
            for value in event.summary.value:
                if value.tag == "_hparams_/session_end_info":
                    self.has_hparams = True
                elif value.HasField("simple_value"):  # A float32, so round it to the digits that it has.
                    yield {"step": event.step, value.tag: float(f"{value.simple_value:.7g}")}
                elif value.HasField("tensor") and not value.tensor.tensor_shape.dim and not value.tensor.string_val:
                    yield {"step": event.step, value.tag: make_ndarray(value.tensor).item()}
        self._buffer = data[offset:]


class WandbParser:
    """Parses a `.wandb` file, a LevelDB log of protocol buffers. The wandb package has their classes but no reader."""

    _BLOCK_BYTES = 32768
    _HEADER_BYTES = 7
    # The LevelDB fragment types that end an entry.
    _FULL_FRAGMENT = 1
    _LAST_FRAGMENT = 4

    def __init__(self, metric: str | None) -> None:
        self._buffer = b""
        self._buffer_file_offset = 0
        self._partial_entry = b""

    def parse_chunk(self, chunk: bytes) -> Iterator[Record]:
        from wandb.proto.wandb_internal_pb2 import Record as Entry

        for entry in map(Entry.FromString, self._iter_entries(chunk)):
            record = _convert_wandb_items(entry.history.item or entry.summary.update)
            if entry.history.item or not any(name.startswith("_") for name in record):
                yield record

    def parse_config(self, data: bytes) -> Record:
        """Return the run's `wandb.config`. `data` is the entire file."""
        from wandb.proto.wandb_internal_pb2 import Record as Entry

        entries = map(Entry.FromString, self._iter_entries(data))
        items = (item for entry in entries for item in (*entry.run.config.update, *entry.config.update))
        return {name: value for name, value in _convert_wandb_items(items).items() if not name.startswith("_")}

    def _iter_entries(self, chunk: bytes) -> Iterator[bytes]:
        """Yield each serialized entry that `chunk` completes, reassembled from its fragments."""
        data = self._buffer + chunk
        offset = 0
        while offset + self._HEADER_BYTES <= len(data):
            file_offset = self._buffer_file_offset + offset
            bytes_to_block_end = self._BLOCK_BYTES - file_offset % self._BLOCK_BYTES
            if file_offset == 0 or bytes_to_block_end < self._HEADER_BYTES:  # The file header, or block padding.
                offset += min(bytes_to_block_end, self._HEADER_BYTES)
                continue
            length, fragment_type = struct.unpack_from("<HB", data, offset + 4)  # A 4-byte checksum comes first.
            fragment_end = offset + self._HEADER_BYTES + length
            if fragment_end > len(data):
                break
            self._partial_entry += data[fragment_end - length : fragment_end]
            offset = fragment_end
            if fragment_type in (self._FULL_FRAGMENT, self._LAST_FRAGMENT):
                entry = self._partial_entry
                self._partial_entry = b""
                yield entry
        self._buffer = data[offset:]
        self._buffer_file_offset += offset


def _convert_wandb_items(items: Iterable[Any]) -> Record:
    values = {".".join(item.nested_key) or item.key: json.loads(item.value_json or "null") for item in items}
    return flatten_record(values)
