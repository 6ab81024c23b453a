"""`hpo run`: start or resume a run, display its progress, and print its summary."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from hpo_cli.backends.registry import load_backend_class
from hpo_cli.backends.slots import SlotAllocation
from hpo_cli.cli.display import create_progress_display
from hpo_cli.cli.run_plan import describe_trial
from hpo_cli.cli.terminal import (
    create_confirmation_prompt,
    print_error,
    print_output,
    print_status,
    print_warning,
)
from hpo_cli.core.errors import UsageError
from hpo_cli.core.formatting import format_command, format_count, format_number, format_resume_hint
from hpo_cli.report import export, summary_text
from hpo_cli.report.analysis import analyze_run
from hpo_cli.report.best_trial import cache_best_trial
from hpo_cli.report.result import Result, summarize_run
from hpo_cli.report.terminal_summary import format_analysis, format_run_failure, format_summary
from hpo_cli.running.launch import launch_run, load_target
from hpo_cli.running.runner import ProgressCallback
from hpo_cli.store.journal import WriteError
from hpo_cli.store.run_dir import Run

_SIGNAL_EXIT_CODE_BASE = 128


@dataclass(frozen=True, kw_only=True)
class RunCommand:
    """One invocation of `hpo run`. The fields are its flags."""

    quiet: bool
    assume_yes: bool
    as_json: bool
    include_curves: bool
    rerun_failed: bool
    require_target: bool

    def execute_run(self, target: Path, run_directory: Path | None, overrides: Sequence[str]) -> int:
        """Run `target`, a manifest or a run directory, with the `key=value` `overrides`. Return the exit code."""
        # With --json, stdout holds only the JSON: the summary and inline trials' output go to stderr.
        with redirect_stdout(sys.stderr if self.as_json else sys.stdout):
            confirmation_prompt = create_confirmation_prompt(self.assume_yes)
            loaded, directory = load_target(target, run_directory, overrides, confirmation_prompt)
            if self.require_target and loaded.manifest.budget.target is None:
                raise UsageError("--require-target needs a target; add one, or pass --set objective.target=VALUE")
            run, signal_number = launch_run(loaded, directory, self._display_progress, self.rerun_failed)
            result = summarize_run(run)
            exit_code = self._report_result(run, result)
        if self.as_json:
            print(export.format_json([result], self.include_curves))
        return _SIGNAL_EXIT_CODE_BASE + signal_number if signal_number else exit_code

    @contextmanager
    def _display_progress(self, run: Run, slots: SlotAllocation, warnings: Sequence[str]) -> Iterator[ProgressCallback]:
        """Print the run's header and `warnings`. Yield a callback that updates the display and `best.json`."""
        run_path = run.directory.display_path
        if not self.quiet:
            verb = "Continuing" if len(run.history.launches) > 1 else "Starting"
            workers = format_count(slots.worker_count, "worker")
            if slots.is_adaptive:
                workers = f"up to {workers}"
            print_status(f"{verb} {run_path}: {run.engine} with {workers}, on {describe_trial(run.manifest)}")
        for warning in warnings:
            print_warning(f"warning: {warning}")
        try:
            with ExitStack() as stack:
                # An in-process trial prints to the same terminal, which would corrupt a live display.
                force_plain = load_backend_class(run.manifest.resources.backend).is_in_process
                on_progress: ProgressCallback = _ignore_progress
                if not self.quiet:
                    on_progress = stack.enter_context(create_progress_display(run, force_plain))
                yield stack.enter_context(cache_best_trial(run, on_progress))
        except WriteError as error:
            error.args = (f"{error}\n{format_resume_hint(run_path)}",)
            raise

    def _report_result(self, run: Run, result: Result) -> int:
        """Print the summary or the failure of `run`, and return the exit code."""
        if result.status == "failed":
            print_error(format_run_failure(run))
            return 1
        if not self.quiet:
            print_status("")
        should_print_summary = not (self.quiet and self.as_json)
        if should_print_summary:
            _print_summary(run, result)
        if result.status == "finished" and result.best is None:
            print_error("The run has no winner." if should_print_summary else summary_text.explain_missing_winner(run))
            return 1
        if self.require_target and (message := _explain_missed_target(run, result)):
            print_error(message)
            return 1
        return 0


def _ignore_progress(trial: object, elapsed_seconds: float) -> None:
    pass


def _print_summary(run: Run, result: Result) -> None:
    run_path = run.directory.display_path
    print_output(format_summary(run, result))
    if result.status == "interrupted":
        print_status(f"\nNothing finished is lost. {format_resume_hint(run_path)}")
    else:
        print_output(format_analysis(analyze_run(run)))
        print_output(f"For charts: {format_command('report', run_path)}")


def _explain_missed_target(run: Run, result: Result) -> str | None:
    """Return an error message unless the selected trial reaches `objective.target`.

    The mean of the confirmation repeats is used if there is one, since the search's value has selection bias.
    """
    budget = run.manifest.budget
    prefix = f"The target of {format_number(budget.target, 12)} was not reached"
    if result.best is None:
        return f"{prefix}: there is no winner."
    confirmed_mean = result.best.confirm.mean if result.best.confirm else None
    value = result.best.value if confirmed_mean is None else confirmed_mean
    if budget.check_target(run.history.objectives.to_loss(value)):
        return None
    suffix = "" if confirmed_mean is None else " on fresh seeds"
    return f"{prefix}: the winner has {summary_text.get_first_objective_name(run)} {format_number(value, 12)}{suffix}."
