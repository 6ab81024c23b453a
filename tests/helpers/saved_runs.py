"""The run directories that released versions wrote."""

import os
import shutil

from helpers.project import REPOSITORY_ROOT

SAVED_RUNS_DIRECTORY = REPOSITORY_ROOT / "tests/saved_runs"


def copy_saved_runs(project, format_name):
    """Copy the runs of `format_name`, such as "format-1", and their project's files into `project`."""
    shutil.copytree(SAVED_RUNS_DIRECTORY / format_name, project.path, dirs_exist_ok=True)
    # With a recent journal, the runner on the other host would be presumed alive.
    for journal_path in project.path.glob("*/journal.jsonl"):
        os.utime(journal_path, (0, 0))
