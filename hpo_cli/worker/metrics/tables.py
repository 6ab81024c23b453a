"""Parses printed tables: column tables with a header row, and key-value tables with one name and value per row."""

import re
from collections.abc import Collection

from hpo_cli.worker.metrics.matches import TableRow, build_signature
from hpo_cli.worker.metrics.numbers import parse_number
from hpo_cli.worker.metrics.records import Record

_BORDER_CHARACTERS = "|│┃║"
_BORDER_PATTERN = re.compile(f"[{_BORDER_CHARACTERS}]")
_COLUMN_GAP_PATTERN = re.compile(r"\s{2,}+|\t")
_DIGIT_PATTERN = re.compile(r"\d")
_TRAILING_VALUE_PATTERN = re.compile(r"\s\d+\.\d+\Z")
"""Matches the cell of a name and a value in "| epoch 3 | valid loss 6.26 |", which is not a header."""
_RESULTS_TITLE_PATTERN = re.compile(r"(?i)result|metric|eval|summary|score|:\Z|\A\W*\w+\W*\Z")
_TIMESTAMP_WORD_PATTERN = re.compile(
    r"(?i)mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec|[ap]m"
)
_MAX_LINE_CHARS = 2000
_MAX_KEY_VALUE_ROWS = 300


class TableParser:
    """Parses tables line by line. If there are `required_columns`, a header must contain one of them."""

    def __init__(self, required_columns: Collection[str] = ()) -> None:
        self.headers: list[list[str]] = []
        """The latest header row, in each way that it can be split into cells."""
        self.latest_row: TableRow | None = None
        """The row that `parse_line` last returned, or None if that was a key-value table."""
        self._required_columns = frozenset(required_columns)
        self._has_borders = False
        self._title = ""
        self._previous_text = ""
        self._number_columns: list[int] = []
        """The indices of the cells that hold a plain number in the table's first row."""
        self._key_value_record: Record = {}
        self._section_prefix = ""

    def parse_line(self, line: str) -> Record | None:
        """Return the column table's row on `line`, or the key-value table that `line` ends.

        The keys of a key-value table start with the name of their section, such as `eval/`.
        """
        if len(line) > _MAX_LINE_CHARS:
            return self._end_key_value_table()
        tokenizations = _tokenize_row(line)
        has_borders = bool(_BORDER_PATTERN.search(line))
        for cells in tokenizations if has_borders == self._has_borders else ():
            header = next((header for header in self.headers if len(header) == len(cells)), None)
            if header and self._accept_row(cells):
                label = None if _DIGIT_PATTERN.match(cells[0]) or parse_number(cells[0]) is not None else cells[0]
                self.latest_row = TableRow(line, self._title, label)
                self._previous_text = ""
                return dict(zip(header, cells, strict=True))
        self.latest_row = None
        if line[:1] in _BORDER_CHARACTERS and len(tokenizations[0]) == 2:
            key, value = tokenizations[0]
            if not value or parse_number(value) is not None or self._key_value_record:
                self._add_key_value_row(key, value)
                return None
        if headers := [cells for cells in tokenizations if self._is_header(cells)]:
            self.headers = headers
            self._has_borders = has_borders
            self._title = self._previous_text
            self._number_columns = []
        elif has_borders and len(tokenizations[0]) > 2 and all(cell[:1].isalpha() for cell in tokenizations[0]):
            self.headers = []  # Another table starts.
        elif not has_borders and any(map(str.isalpha, line)):
            self._previous_text = line
        return self._end_key_value_table()

    def _accept_row(self, cells: list[str]) -> bool:
        """Return whether `cells` are data, with plain numbers in half of the columns where the first row has them."""
        if not _is_data_row(cells):
            return False
        number_columns = [index for index, cell in enumerate(cells) if parse_number(cell) is not None]
        self._number_columns = self._number_columns or number_columns
        shared_count = len(set(number_columns).intersection(self._number_columns))
        return 2 * shared_count >= max(1, len(self._number_columns))

    def _is_header(self, cells: list[str]) -> bool:
        """Return whether `cells` are two or more distinct names, without values."""
        if self._required_columns and self._required_columns.isdisjoint(cells):
            return False
        if len(cells) < 2 or len(set(cells)) < len(cells):
            return False
        return not any(
            parse_number(cell) is not None or "=" in cell or _TRAILING_VALUE_PATTERN.search(cell) for cell in cells
        )

    def _add_key_value_row(self, key: str, value: str) -> None:
        if not value:
            self._section_prefix = key if key.endswith("/") else ""
        elif len(self._key_value_record) < _MAX_KEY_VALUE_ROWS:
            self._key_value_record[self._section_prefix + key] = value

    def _end_key_value_table(self) -> Record | None:
        record = self._key_value_record
        self._key_value_record = {}
        self._section_prefix = ""
        return record or None


def find_distinguishing_labels(first: TableRow, second: TableRow) -> tuple[str, str] | None:
    """Return the words that show `first` and `second` to measure different things, such as `bbox` and `segm`.

    They are the rows' labels, or the one word in which the titles of two tables of results differ.
    """
    if first.label and second.label and build_signature(first.label) != build_signature(second.label):
        return first.label, second.label
    if not all(_RESULTS_TITLE_PATTERN.search(row.title) for row in (first, second)):
        return None
    first_words, second_words = (build_signature(row.title).split() for row in (first, second))
    if len(first_words) != len(second_words):
        return None
    differences = [
        (first_word, second_word)
        for first_word, second_word in zip(first_words, second_words, strict=True)
        if first_word != second_word and not _TIMESTAMP_WORD_PATTERN.fullmatch(first_word)
    ]
    return differences[0] if len(differences) == 1 else None


def has_label(row: TableRow, label: str) -> bool:
    """Return whether `label` is the label of `row`, or a word in its table's title."""
    return label == row.label or label in build_signature(row.title).split()


def _is_data_row(cells: list[str]) -> bool:
    """Return whether at least half of `cells` contain numbers, or all of them if there are at most two."""
    numeric_count = sum(bool(_DIGIT_PATTERN.search(cell)) or cell.lower() == "nan" for cell in cells)
    return 2 * numeric_count >= len(cells) if len(cells) > 2 else numeric_count == len(cells)


def _tokenize_row(line: str) -> list[list[str]]:
    """Return the ways to split `line` into cells: at its borders, or else at wide gaps and at any whitespace."""
    if not _BORDER_PATTERN.search(line):
        return [_COLUMN_GAP_PATTERN.split(line), line.split()]
    start = 1 if line[0] in _BORDER_CHARACTERS else 0
    end = len(line) - 1 if line[-1] in _BORDER_CHARACTERS else len(line)
    return [[cell.strip() for cell in _BORDER_PATTERN.split(line[start:end])]]
