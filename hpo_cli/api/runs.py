"""`hpo_cli.run`, `hpo_cli.load` and `hpo_cli.replay`."""

import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hpo_cli.api.arguments import (
    ManifestArgument,
    PathArgument,
    check_manifest_type,
    emit_warning,
    format_assignments,
    normalize_overrides,
)
from hpo_cli.api.callables import ResolvedCallable, reject_optuna_objective, resolve_callable
from hpo_cli.api.progress import open_progress_display
from hpo_cli.backends.slots import SlotAllocation
from hpo_cli.core.errors import HpoError, UsageError
from hpo_cli.core.formatting import format_resume_hint
from hpo_cli.manifest.loading import load_manifest_data
from hpo_cli.report.best_trial import cache_best_trial, resolve_trial
from hpo_cli.report.python_commands import use_python_commands
from hpo_cli.report.result import Result, summarize_run
from hpo_cli.report.terminal_summary import format_run_failure
from hpo_cli.running.launch import ConfirmCallback, launch_run, load_target
from hpo_cli.running.replay_plan import Replay, plan_replay
from hpo_cli.running.runner import ProgressCallback
from hpo_cli.runtime import process_state
from hpo_cli.runtime.pickled_target import inline_target
from hpo_cli.store.run_dir import Run, RunDirectory


def run(
    manifest: ManifestArgument,
    run_dir: PathArgument | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    trust: bool = False,
    rerun_failed: bool = False,
    progress: bool | None = None,
) -> Result:
    """Start or continue a run, and return its result.

    Args:
        manifest: A manifest's path, a manifest as a dict, or a run directory to continue. Paths in a
            dict are relative to the working directory, and its `function` or `trainer` may be any callable.
        run_dir: The run directory. The default is a new one under `runs/`.
        overrides: Manifest values by dotted key, as for `--set`.
        trust: Whether to continue another user's run directory, which specifies the code to execute.
        rerun_failed: Whether to rerun the failed trials of a continued run.
        progress: Whether to show progress. By default it is shown in a notebook and on a terminal.

    Raises:
        UsageError: The manifest is invalid.
        HpoError: The run failed. `load` can still open what was recorded.
    """
    if process_state.active_imports:
        raise UsageError("importing the trial called hpo_cli.run; put that call under `if __name__ == '__main__':`")
    reject_optuna_objective(manifest)
    check_manifest_type(manifest)
    assignments = format_assignments(overrides)
    if isinstance(manifest, Mapping):
        run_directory = RunDirectory(run_dir) if run_dir else None
        saved_trial = run_directory.read_run().manifest.trial if run_directory and run_directory.is_run() else None
        resolved = resolve_callable(manifest, overrides or {}, saved_trial)
        loaded_manifest = load_manifest_data(resolved.manifest, Path.cwd(), assignments)
    else:
        resolved = ResolvedCallable({})
        loaded_manifest, run_directory = load_target(
            Path(manifest), Path(run_dir) if run_dir else None, assignments, _create_trust_callback(trust)
        )
    open_display = partial(_display_run, shows_progress=progress)
    with inline_target.set(resolved.target):
        ended_run, stop_signal = launch_run(
            loaded_manifest, run_directory, open_display, rerun_failed, resolved.pickled_callable
        )
    with use_python_commands(ended_run):
        if stop_signal == signal.SIGINT:
            raise KeyboardInterrupt(f"Nothing finished is lost. {format_resume_hint(ended_run.directory.display_path)}")
        if stop_signal:
            signal.raise_signal(stop_signal)  # The run is saved, so defer to the caller's handler.
        if ended_run.status == "failed":
            raise HpoError(format_run_failure(ended_run))
    return summarize_run(ended_run)


def load(run_dir: PathArgument) -> Result:
    """Return the result of the run in `run_dir`, whether it is finished, killed or still running."""
    return summarize_run(RunDirectory(run_dir).read_run())


def replay(
    run_dir: PathArgument,
    trial: int | None = None,
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Replay:
    """Retrain a trial of the run in `run_dir` from scratch, as `hpo replay` does.

    Args:
        trial: The trial's number. The default is the winner.
        seed: Replaces the recorded seeds.
        overrides: Parameters, constants or manifest keys to change, as for `--set`.
        trust: Whether to run the code of another user's run directory.

    Raises:
        HpoError: The replay failed.
    """
    for name, number in {"trial": trial, "seed": seed}.items():
        if number is not None and not (hasattr(number, "__index__") and number >= 0):
            raise UsageError(f"{name} must be an integer from 0, not {number!r}")
    saved_run = RunDirectory(run_dir).read_run()
    with use_python_commands(saved_run):
        recorded_trial = resolve_trial(saved_run, trial)
    seed = None if seed is None else int(seed)
    plan = plan_replay(saved_run, recorded_trial, seed, normalize_overrides(overrides), _create_trust_callback(trust))
    for message in plan.warnings:
        emit_warning(message)
    return plan.execute(notify=emit_warning)


def _create_trust_callback(trust: bool) -> ConfirmCallback | None:
    return (lambda question: True) if trust else None


@contextmanager
def _display_run(
    run: Run, slots: SlotAllocation, messages: Sequence[str], shows_progress: bool | None
) -> Iterator[ProgressCallback]:
    """Issue `messages` and the run's warnings as Python warnings, show progress, and maintain the `hpo best` cache."""
    for message in messages:
        emit_warning(message)
    with open_progress_display(run, shows_progress) as on_progress, cache_best_trial(run, on_progress) as callback:
        yield callback
    for message in run.history.warnings:
        emit_warning(message)
