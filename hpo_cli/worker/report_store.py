"""Keeps the reports of a `trial.resumable` trial in its directory, so that its next attempt continues the curve."""

import contextlib
import json
from typing import NamedTuple


class StoredReport(NamedTuple):
    """One report, and the position that it stated."""

    metrics: dict[str, float]
    fold: float | None
    epoch: float | None
    is_correction: bool = False


class ReportStore:
    """The JSON lines file at `path`. `earlier_reports` are those that it held when this attempt began."""

    def __init__(self, path: str, step_metric: str | None) -> None:
        self._path = path
        self._step_metric = step_metric
        self.earlier_reports: list[StoredReport] = []
        # The interruption may have truncated the last line.
        with contextlib.suppress(FileNotFoundError, ValueError), open(path, encoding="utf-8") as file:
            for line in file:
                self.earlier_reports.append(StoredReport(*json.loads(line)))

    def select_reports_before(self, report: StoredReport) -> list[StoredReport]:
        """Return the `earlier_reports` that precede `report`. The script repeats those after its last checkpoint."""
        position = self._get_position(report)
        for index, earlier_report in enumerate(self.earlier_reports):
            earlier_position = self._get_position(earlier_report)
            if position and earlier_position and earlier_position >= position:
                return self.earlier_reports[:index]
        return self.earlier_reports

    def write_report(self, report: StoredReport, is_first: bool) -> None:
        """Append `report`, or replace the file's content with it if it `is_first`."""
        with open(self._path, "w" if is_first else "a", encoding="utf-8") as file:
            print(json.dumps(report), file=file)

    def _get_position(self, report: StoredReport) -> tuple[float, float] | None:
        progress = report.metrics.get(self._step_metric) if self._step_metric else report.epoch
        if progress is None and report.fold is None:
            return None
        return report.fold or 0, progress or 0
