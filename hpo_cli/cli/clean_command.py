"""`hpo clean`: delete what a run's losing trials saved."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import typer

from hpo_cli.cli.terminal import print_output, print_warning
from hpo_cli.core.errors import HpoError, UsageError
from hpo_cli.core.formatting import format_byte_size, format_command, format_count, format_table, truncate_text
from hpo_cli.running.cleanup import CleanupPlan, plan_cleanup
from hpo_cli.store.inventory import measure_freed_bytes
from hpo_cli.store.run_dir import RunDirectory
from hpo_cli.store.trial_files import delete_trial_files

_MAX_LISTED_ITEMS = 12
_MAX_NAME_LENGTH = 60


def execute_clean(run_path: Path, keep_count: int, assume_yes: bool) -> None:
    """Show and delete the files of the trials in `run_path` that are not needed, keeping the best `keep_count`."""
    run_directory = RunDirectory(run_path)
    if run_directory.read_run().status == "running":
        raise UsageError(
            f"{run_path} is running, so nothing was deleted; wait for it, or end it with "
            f"{format_command('stop', str(run_path))}"
        )
    # The lock keeps a runner from continuing the run between the plan and the deletion.
    with closing(run_directory.acquire_journal()):
        plan = plan_cleanup(run_directory.read_run(), keep_count)
        for path in plan.skipped_paths[:_MAX_LISTED_ITEMS]:
            print_warning(f"{run_path / path} is a link or a mount point, so its content stays.")
        print_output("\n".join(_describe_plan(plan, run_directory.display_path)))
        if not plan.deletions:
            return
        if not assume_yes:
            _confirm_deletion()
        errors = [error for selection in plan.deletions for error in delete_trial_files(run_directory.path, selection)]
    if errors:
        lines = [
            f"{format_count(len(errors), 'file')} in {run_path} could not be deleted:",
            *errors[:_MAX_LISTED_ITEMS],
        ]
        raise HpoError("\n  ".join(lines))
    print_output(f"Deleted {_describe_size(_list_statuses(plan))}.")


def _confirm_deletion() -> None:
    """Ask at the terminal, and raise UsageError unless the answer is yes."""
    if not sys.stdin.isatty():
        raise UsageError("nothing was deleted; to delete these without being asked, add --yes")
    if not typer.confirm("Delete them?", err=True):
        raise UsageError("nothing was deleted")


def _describe_plan(plan: CleanupPlan, run_path: str) -> Iterator[str]:
    """Yield the lines that show what `plan` deletes, by name and largest first, and what it keeps."""
    if plan.deletions:
        trial_count = len({selection.trial_number for selection in plan.deletions})
        size_text = _describe_size(_list_statuses(plan))
        yield f"To delete in {run_path}: {size_text}, of {format_count(trial_count, 'trial')}."
        yield from format_table(_build_deletion_table(plan))
    else:
        yield f"There is nothing to delete in {run_path}."
    yield "These stay:"
    for reason, trial_numbers in plan.kept_numbers_by_reason.items():
        yield f"  {_format_trial_numbers(trial_numbers)}: {reason}"
    yield "  every result and log, and your preserved files"


def _build_deletion_table(plan: CleanupPlan) -> list[list[str]]:
    """Return a row for each name directly under the trials' directories: its size and its trials."""
    statuses_by_name = defaultdict[str, list[os.stat_result]](list)
    numbers_by_name = defaultdict[str, set[int]](set)
    for selection in plan.deletions:
        for path, status in selection.files.items():
            name = "".join(path.partition("/")[:2])
            statuses_by_name[name].append(status)
            numbers_by_name[name].add(selection.trial_number)
    size_by_name = {name: measure_freed_bytes(statuses) for name, statuses in statuses_by_name.items()}
    names = sorted(size_by_name, key=lambda name: (-size_by_name[name], name))
    rows = [
        [
            truncate_text(name, _MAX_NAME_LENGTH),
            format_byte_size(size_by_name[name]),
            _format_trial_numbers(sorted(numbers_by_name[name])),
        ]
        for name in names[:_MAX_LISTED_ITEMS]
    ]
    if other_names := names[_MAX_LISTED_ITEMS:]:
        other_bytes = sum(size_by_name[name] for name in other_names)
        rows.append([format_count(len(other_names), "other name"), format_byte_size(other_bytes), ""])
    return rows


def _list_statuses(plan: CleanupPlan) -> list[os.stat_result]:
    return [status for selection in plan.deletions for status in selection.files.values()]


def _describe_size(statuses: list[os.stat_result]) -> str:
    return f"{format_byte_size(measure_freed_bytes(statuses))} in {format_count(len(statuses), 'file')}"


def _format_trial_numbers(trial_numbers: Iterable[int]) -> str:
    numbers = list(map(str, trial_numbers))
    text = f"{'trial' if len(numbers) == 1 else 'trials'} {', '.join(numbers[:_MAX_LISTED_ITEMS])}"
    return f"{text} and {len(numbers) - _MAX_LISTED_ITEMS:,} more" if len(numbers) > _MAX_LISTED_ITEMS else text
