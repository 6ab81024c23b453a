"""`hpo replay`: retrain a recorded trial from scratch, and compare its value with the recorded one."""

from collections.abc import Sequence
from pathlib import Path

from hpo_cli.cli.assignments import parse_assignments
from hpo_cli.cli.terminal import create_confirmation_prompt, print_output, print_status, print_warning
from hpo_cli.core.formatting import format_number, format_params, format_table
from hpo_cli.core.trial import Trial
from hpo_cli.report import summary_text
from hpo_cli.report.best_trial import resolve_trial
from hpo_cli.running.replay_plan import Replay, plan_replay
from hpo_cli.store.run_dir import Run, RunDirectory
from hpo_cli.worker.job import Job


def execute_replay(
    run_directory: Path, trial_number: int | None, assignments: Sequence[str], seed: int | None, assume_yes: bool
) -> None:
    """Replay a trial of the run in `run_directory`, and print the result.

    Args:
        trial_number: The trial to replay, or None for the selected trial.
        assignments: `key=value` overrides of parameters, constants or manifest keys.
        seed: Replaces the recorded seeds, unless it is None.
        assume_yes: Whether to run the code of an untrusted run directory without asking.
    """
    run = RunDirectory(run_directory).read_run()
    trial = resolve_trial(run, trial_number)
    override_values = parse_assignments(run.manifest, assignments)
    plan = plan_replay(run, trial, seed, override_values, create_confirmation_prompt(assume_yes))
    for warning in plan.warnings:
        print_warning(f"warning: {warning}")
    conditions = "the recorded seeds" if seed is None else f"seed {seed}"
    if override_values:
        conditions += f", and {format_params(override_values)}"
    print_status(f"Replaying trial {trial.number} with {conditions}")
    metric_name = summary_text.get_first_objective_name(plan.run)

    def print_interval(job: Job, outcome: Trial) -> None:
        step = job.start_step + outcome.steps
        print_status(f"step {step}: {metric_name} {format_number(outcome.value)}  {format_params(job.params)}")

    replay = plan.execute(print_status, print_interval)
    print_output(f"Replayed {metric_name}: {replay.value!r}, {_compare_with_recorded(replay)}", bold=True)
    print_output(_format_details(run, replay))
    if seed is None and not override_values and replay.recorded_value not in (None, replay.value):
        print_status(
            "The seeds were the same, so the trial has randomness of its own, or its code, data or machine changed."
        )
    elif seed is not None and seed != trial.seed and replay.value == replay.recorded_value:
        print_status(
            "Another seed gave exactly the same value, so the trial may not use it, and this may confirm nothing. "
            "If the trial has a seed of its own, change that one: --set NAME=1."
        )


def _compare_with_recorded(replay: Replay) -> str:
    if replay.recorded_value is None:
        return "for which the run recorded no value"
    relation = "the same as" if replay.value == replay.recorded_value else "against"
    return f"{relation} the recorded {replay.recorded_value!r}"


def _format_details(run: Run, replay: Replay) -> str:
    details = {
        "Directory": run.directory.to_display_path(replay.dir),
        "Checkpoint": replay.checkpoint and run.directory.to_display_path(replay.checkpoint),
        "Test": ", ".join(f"{name} {format_number(value)}" for name, value in (replay.test or {}).items()),
    }
    return "\n".join(format_table([[f"{label}:", text] for label, text in details.items() if text], indent=""))
