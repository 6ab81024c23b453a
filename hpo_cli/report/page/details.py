"""Build the per-trial details of the page (error, command, log tail and curves) within a size budget."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from hpo_cli.core.formatting import sanitize_text
from hpo_cli.core.secrets import register_secrets
from hpo_cli.core.trial import Trial
from hpo_cli.report.abbreviation import subsample_evenly
from hpo_cli.report.metric_reports import read_reports
from hpo_cli.report.page.columns import round_significant
from hpo_cli.report.summary_text import get_objective_names, has_standalone_command
from hpo_cli.running.rerun_commands import RerunCommandBuilder
from hpo_cli.store.run_dir import Run
from hpo_cli.store.secret_fingerprints import find_fingerprinted_secrets, read_fingerprints
from hpo_cli.worker.errors import render_terminal_line

_FEATURED_TRIAL_WEIGHT = 15

# Estimated sizes in JSON.
_TRIAL_OVERHEAD_BYTES = 80
_CURVE_OVERHEAD_BYTES = 10
_CURVE_POINT_BYTES = 12

_MIN_CURVE_POINTS = 6
_MAX_CURVE_POINTS = 400
_MIN_LOG_BUDGET_BYTES = 40
_LOG_TAIL_BYTES = 16_384
_MAX_LOG_LINES = 40
_MAX_LOG_LINE_LENGTH = 400

type _CurvePoints = list[tuple[int, float | None]]


def serialize_script_data(data: Any) -> str:
    """Serialize `data` as compact JSON with "<" escaped, so that no string can close its script element."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False, ensure_ascii=False).replace("<", "\\u003c")


class DetailBuilder:
    """Builds what the trial dialog shows besides the columns, with all text sanitized."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._fingerprints = read_fingerprints(run.directory.secret_fingerprints_path)
        self._objective_names = get_objective_names(run)
        has_curves = any(len(trial.curve) > 1 or not trial.is_finished for trial in run.history.trials_by_id)
        self._reports_by_id = read_reports(run.directory.journal_path)[1] if has_curves else []
        self._command_builder = RerunCommandBuilder(run) if has_standalone_command(run) else None

    def build_details(
        self, trials: Sequence[Trial], featured_trials: Collection[Trial], budget_bytes: int
    ) -> list[dict[str, Any]]:
        """Return the details of each of `trials`, in about `budget_bytes` of JSON in total.

        `featured_trials` are processed first and get a larger allocation. The bytes that a trial
        does not use are divided among the remaining trials.
        """
        weights = {trial: _FEATURED_TRIAL_WEIGHT if trial in featured_trials else 1 for trial in trials}
        remaining_weight = sum(weights.values())
        remaining_bytes = budget_bytes
        details = {}
        for trial in sorted(trials, key=lambda trial: -weights[trial]):
            allocated_bytes = max(0, remaining_bytes) * weights[trial] // remaining_weight
            details[trial] = self._build_trial_details(trial, allocated_bytes)
            remaining_bytes -= len(serialize_script_data(details[trial]).encode())
            remaining_weight -= weights[trial]
        return [details[trial] for trial in trials]

    def _build_trial_details(self, trial: Trial, budget_bytes: int) -> dict[str, Any]:
        """Spend `budget_bytes` on the error, command, log, traceback and curves of `trial`, in that order."""
        details: dict[str, Any] = {"name": trial.name}
        remaining_bytes = budget_bytes - _TRIAL_OVERHEAD_BYTES

        error = sanitize_text(trial.error or "")[: max(100, budget_bytes // 4)]
        if error:
            details["error"] = error
            remaining_bytes -= len(error)

        if self._command_builder:
            command = sanitize_text(self._command_builder.build_command(trial))
            if len(command) <= budget_bytes // 2:
                details["command"] = command
                remaining_bytes -= len(command)

        is_log_prioritized = trial.error or len(trial.curve) < 2
        log = self._read_log_tail(trial, remaining_bytes // (2 if is_log_prioritized else 3))
        if log is not None:
            details["log"] = log
            remaining_bytes -= len(log)

        traceback = sanitize_text(trial.detail or "")
        if traceback not in (log or "") and len(traceback) <= remaining_bytes // 2:
            details["traceback"] = traceback
            remaining_bytes -= len(traceback)

        curves, is_subsampled = self._encode_curves(trial, remaining_bytes)
        if curves:
            details["curves"] = curves
        if is_subsampled:
            details["is_subsampled"] = True
        return details

    def _read_log_tail(self, trial: Trial, budget_bytes: int) -> str | None:
        """Return the last lines of the log of `trial` that fit in `budget_bytes`, or None if unavailable.

        Each line is masked before it is truncated, because a truncated secret would not be recognized.
        """
        if self._fingerprints is None:  # The inherited secrets in the log could not be recognized.
            return None
        path = self._run.directory.get_log_path(trial)
        if budget_bytes < _MIN_LOG_BUDGET_BYTES or os.path.islink(path) or not os.path.isfile(path):
            return None
        try:
            with open(path, "rb") as file:
                file_size = file.seek(0, os.SEEK_END)
                offset = file.seek(max(0, file_size - _LOG_TAIL_BYTES))
                log_tail = file.read(_LOG_TAIL_BYTES)
        except OSError:
            return None
        if secrets := find_fingerprinted_secrets(log_tail, self._fingerprints):
            register_secrets(secrets)
        raw_lines = log_tail.decode(errors="replace").split("\n")
        if offset:
            # The first line is incomplete, except for what follows a carriage return.
            raw_lines[0] = raw_lines[0].partition("\r")[2]

        reversed_lines: list[str] = []
        remaining_bytes = budget_bytes
        for raw_line in reversed(raw_lines):
            rendered_line = render_terminal_line(raw_line)
            if not rendered_line:
                continue
            # The log's last line is truncated to fit, so that it is always included.
            max_length = _MAX_LOG_LINE_LENGTH if reversed_lines else min(_MAX_LOG_LINE_LENGTH, budget_bytes)
            line = sanitize_text(rendered_line)[:max_length]
            remaining_bytes -= len(line)
            if len(reversed_lines) == _MAX_LOG_LINES or remaining_bytes < 0:
                break
            reversed_lines.append(line)
        if offset and not reversed_lines:
            return None
        return "\n".join(reversed(reversed_lines))

    def _collect_curves(self, trial: Trial) -> dict[str, _CurvePoints]:
        """Return the `(step, value)` points of each metric of `trial`, with the objectives first.

        A finished trial's metric needs at least two points to count as a curve.
        """
        curves: defaultdict[str, _CurvePoints] = defaultdict(list, {name: [] for name in self._objective_names})
        is_objective_named = self._run.history.objectives.primary.metric is not None
        reports = self._reports_by_id[trial.id] if trial.id < len(self._reports_by_id) else []
        for report in reports:
            for name, value in report.metrics.items():
                curves[name if is_objective_named else self._objective_names[0]].append((report.step, value))
        min_point_count = 2 if trial.is_finished else 1
        return {name: points for name, points in curves.items() if len(points) >= min_point_count}

    def _encode_curves(self, trial: Trial, budget_bytes: int) -> tuple[dict[str, Any], bool]:
        """Return `[steps, values]` by metric within `budget_bytes`, and whether any point was omitted."""
        curves = self._collect_curves(trial)
        encoded_curves = {}
        is_subsampled = False
        remaining_bytes = budget_bytes
        for index, (name, points) in enumerate(curves.items()):
            overhead_bytes = len(name) + _CURVE_OVERHEAD_BYTES
            allocated_bytes = remaining_bytes // (len(curves) - index)
            point_budget = (allocated_bytes - overhead_bytes) // _CURVE_POINT_BYTES
            sampled_points = _subsample_curve(points, min(_MAX_CURVE_POINTS, max(_MIN_CURVE_POINTS, point_budget)))
            remaining_bytes -= overhead_bytes + _CURVE_POINT_BYTES * len(sampled_points)
            if remaining_bytes >= 0:
                steps = [step for step, _ in sampled_points]
                values = [round_significant(value, 5) for _, value in sampled_points]
                encoded_curves[sanitize_text(name)] = [steps, values]
            if remaining_bytes < 0 or len(sampled_points) < len(points):
                is_subsampled = True
        return encoded_curves, is_subsampled


def _subsample_curve(points: _CurvePoints, max_count: int) -> _CurvePoints:
    """Return at most `max_count` of `points`, including the first that is not finite and its predecessor."""
    non_finite_index = next((index for index, (_, value) in enumerate(points) if value is None), None)
    if non_finite_index is None or len(points) <= max_count:
        return subsample_evenly(points, max_count)
    indices = {*subsample_evenly(range(len(points)), max_count - 2), max(0, non_finite_index - 1), non_finite_index}
    return [points[index] for index in sorted(indices)]
