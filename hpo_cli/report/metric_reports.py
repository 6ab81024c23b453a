"""Read every trial's metric reports from the journal, since `History` keeps only a subsampled objective curve."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hpo_cli.core.events import MetricsReported, TrialEnded, TrialRetried, TrialStarted, TrialSuggested
from hpo_cli.store.journal import read_events


@dataclass
class Report:
    """The metrics that a trial reported at one step. The field names are public JSON keys."""

    repeat: int
    """The index of the trial's seed."""
    step: int
    """Under PBT, counted from the start of training, not from the start of the interval."""
    seconds: float | None
    metrics: dict[str, float | None]


def read_curves(journal_path: Path) -> dict[int, list[Report]]:
    """Return, by trial number, the reports that the trial's result is based on, with its repeats concatenated."""
    suggestions, reports_by_id = read_reports(journal_path)
    curves: dict[int, list[Report]] = {}
    for suggestion in suggestions:
        if suggestion.role == "search":
            earlier_reports = curves[suggestion.number] if suggestion.repeat else []
            curves[suggestion.number] = earlier_reports + reports_by_id[suggestion.trial_id]
    return curves


def read_reports(journal_path: Path) -> tuple[list[TrialSuggested], list[list[Report]]]:
    """Return each trial's suggestion and the reports of its latest attempt, both indexed by trial id.

    Auxiliary trials are included. Both lists are empty if `journal_path` does not exist.
    """
    suggestions: list[TrialSuggested] = []
    reports_by_id: list[list[Report]] = []
    with contextlib.suppress(FileNotFoundError):
        for _, event in read_events(journal_path):
            match event:
                case TrialSuggested():
                    suggestions.append(event)
                    reports_by_id.append([])
                case TrialStarted() | TrialRetried():
                    reports_by_id[event.trial_id].clear()
                case MetricsReported():
                    suggestion = suggestions[event.trial_id]
                    reports = reports_by_id[event.trial_id]
                    if event.reset_mode == "void":
                        reports.clear()
                    for row_index, (step, seconds, *_) in enumerate(event.rows):
                        metrics = replace_non_finite(event.get_metrics(row_index))
                        reports.append(Report(suggestion.repeat, suggestion.start_step + step, seconds, metrics))
                case TrialEnded() if event.metrics and not reports_by_id[event.trial_id]:
                    # A trial that reports only once has its metrics in the end event.
                    suggestion = suggestions[event.trial_id]
                    step = suggestion.start_step + event.steps
                    metrics = replace_non_finite(event.metrics)
                    reports_by_id[event.trial_id] = [Report(suggestion.repeat, step, event.seconds, metrics)]
    return suggestions, reports_by_id


def replace_non_finite(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Replace NaN and infinite `metrics` with None, since JSON cannot represent them."""
    return {name: value if math.isfinite(float(value)) else None for name, value in metrics.items()}
