"""Serialize results for `--json` and `--csv`."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from hpo_cli.core.formatting import format_value, sanitize_text
from hpo_cli.core.parameter import is_number
from hpo_cli.report.result import Result, Row, build_table

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_json(results: Sequence[Result], curves: bool = False) -> str:
    """Serialize one result as an object, or multiple `results` as a list. With `curves`, add every metric report."""
    attribute_names = [field.name for field in fields(Result)]
    if curves:
        attribute_names.append("curves")
    documents = [{name: getattr(result, name) for name in attribute_names} for result in results]
    return json.dumps(documents[0] if len(documents) == 1 else documents, default=vars, allow_nan=False)


def format_csv(results: Sequence[Result], curves: bool = False) -> str:
    """Serialize `results` with a row for each trial, or with `curves` for each metric report."""
    header, rows = build_table(results, curves)
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(_format_cell, header))
    for row in rows:
        writer.writerow(_format_cell(_get_cell_value(row, column)) for column in header)
    return output.getvalue()


def _get_cell_value(row: Row, column: str) -> Any:
    """Return `row[column]`. A null parameter becomes "null", because an empty cell means that it is inactive."""
    if column not in row:
        return None
    if row[column] is None and column.startswith("params."):
        return "null"
    return row[column]


def _format_cell(value: Any) -> Any:
    """Sanitize a non-numeric `value`, and escape it if a spreadsheet would evaluate it as a formula."""
    if value is None or is_number(value):
        return value
    text = sanitize_text(format_value(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
