"""`hpo list`: a row for each run under a directory."""

import time
from pathlib import Path

from hpo_cli.cli.terminal import print_output, print_status, print_warning
from hpo_cli.core.errors import UsageError
from hpo_cli.core.formatting import format_byte_size, format_number, format_table, sanitize_text
from hpo_cli.engines.finalists import select_best_trial
from hpo_cli.store.inventory import find_run_directories, get_start_timestamp, measure_tree
from hpo_cli.store.run_dir import Run, RunDirectory

_DEFAULT_ROOT = Path("runs")
_HEADER = ["run", "status", "trials", "best", "age", "disk"]
_SECONDS_BY_UNIT = {"d": 86_400, "h": 3600, "min": 60, "s": 1}


def execute_list(root: Path | None) -> None:
    """Print the runs under `root`, or under `runs` if it is None, oldest first."""
    if root and not root.is_dir():
        raise UsageError(f"{root} is not a directory; give the one that contains your runs")
    root = root or _DEFAULT_ROOT
    dated_rows = sorted(map(_build_dated_row, find_run_directories(root)))
    if not dated_rows:
        print_status(f"There are no runs under {root}.")
        return
    print_output("\n".join(format_table([_HEADER, *(row for _, row in dated_rows)], indent="")))


def _build_dated_row(directory: RunDirectory) -> tuple[float, list[str]]:
    """Return when the run in `directory` started, and its row. An unreadable run gets a warning and an empty row."""
    name = " ".join(sanitize_text(directory.display_path).splitlines())
    disk_usage = format_byte_size(measure_tree(directory.path))
    try:
        run = directory.read_run()
    except UsageError as error:
        print_warning(str(error))
        return 0.0, [name, "unreadable", "-", "-", "-", disk_usage]
    trial_count = f"{sum(trial.is_finished for trial in run.history.trials):,}"
    start_timestamp = get_start_timestamp(run)
    age = _format_age(time.time() - start_timestamp)
    return start_timestamp, [name, run.status, trial_count, _format_best_values(run), age, disk_usage]


def _format_best_values(run: Run) -> str:
    """Format the selected trial's value of each objective, or "-" if `run` has no such trial."""
    trial = select_best_trial(run.manifest, run.history)
    if trial is None:
        return "-"
    objective_values = zip(run.history.objectives.all, trial.values, strict=True)
    texts = [f"{objective.metric or 'value'} {format_number(value)}" for objective, value in objective_values]
    return sanitize_text(", ".join(texts))


def _format_age(seconds: float) -> str:
    """Format `seconds` as a whole number of the largest unit of which it has at least two."""
    unit = next((unit for unit, length in _SECONDS_BY_UNIT.items() if seconds >= 2 * length), "s")
    return f"{max(0, int(seconds // _SECONDS_BY_UNIT[unit]))} {unit}"
