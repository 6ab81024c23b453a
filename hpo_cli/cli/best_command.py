"""`hpo best`. It reads the journal, and imports the report package, only if `best.json` is stale."""

from pathlib import Path

from hpo_cli.cli.terminal import print_data, print_warning
from hpo_cli.core import formatting
from hpo_cli.core.errors import HpoError, UsageError
from hpo_cli.core.secrets import MASK
from hpo_cli.store import best_cache


def execute_best(run_directory: Path, output_format: str, trial_number: int | None) -> None:
    """Print trial `trial_number`, or the selected trial if it is None, in `output_format`."""
    outputs = None
    if trial_number is None:
        outputs = best_cache.load(run_directory, needs_paths=output_format == "command")
    if outputs is None:
        outputs = _compute_outputs(run_directory, trial_number)
    for note in outputs.notes:
        print_warning(note)
    text = outputs.text_by_format.get(output_format)
    if text is None:
        if output_format == "value":
            raise HpoError(f"trial {trial_number} has no value")
        if output_format == "command":
            raise UsageError("hpo did not launch the trials of a Study, so it has no command; use --format args")
        replay_command = formatting.format_command("replay", str(run_directory))
        raise UsageError(
            f"arguments cannot hold a schedule; use --format json, or train it again with {replay_command}"
        )
    if MASK in text:
        print_warning(f"A secret is shown as {MASK}; put it back before you use this.")
    print_data(text)


def _compute_outputs(run_directory: Path, trial_number: int | None) -> best_cache.BestTrialCache:
    from hpo_cli.report.best_trial import format_trial_outputs, resolve_trial
    from hpo_cli.store.run_dir import RunDirectory

    run = RunDirectory(run_directory).read_run()
    return format_trial_outputs(run, resolve_trial(run, trial_number), is_winner=trial_number is None)
