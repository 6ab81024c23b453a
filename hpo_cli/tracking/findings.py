"""Tells the user what file tracking did, and what it could not see."""

import json
import os
import shlex
from collections.abc import Sequence

from hpo_cli.core.formatting import truncate_text
from hpo_cli.tracking.locations import is_within
from hpo_cli.tracking.records import Finding
from hpo_cli.tracking.workspace import VERSIONS_DIRECTORY_NAME, Workspace

_OWN_DIRECTORY_ADVICE = "write it into the trial's own directory: {trial_dir} in the command, or HPO_TRIAL_DIR"
_VERSION_LOCATION = f"Each trial's version is under {VERSIONS_DIRECTORY_NAME}/ in the trial's directory"


def describe_undeclared_outputs(patterns: Sequence[str], declared_patterns: Sequence[str]) -> str:
    """Return why the run stops, since an untracked process wrote `patterns`, and the ways to continue it."""
    option = shlex.quote(f"trial.outputs={json.dumps([*declared_patterns, *patterns])}")
    return (
        f"{truncate_text(', '.join(patterns), 150)} changed while the trial ran a process whose files hpo cannot see, "
        f"so trials may read each other's results. Either {_OWN_DIRECTORY_ADVICE}; or make trials take turns, each "
        f"starting without it, by continuing with\n  --set {option}\n"
        "If it is a download or your own work, continue the run as it is."
    )


def describe_findings(workspace: Workspace) -> dict[str, str]:
    """Return messages by a key that stays the same as more paths of a kind are found."""
    tables = workspace.store.tables
    messages: dict[str, str] = {}
    if not any(map(tables.get, Finding)):
        return messages

    def format_path(path: str) -> str:
        project_directory = workspace.project_directory
        return os.path.relpath(path, project_directory) if is_within(path, project_directory) else path

    def format_paths(paths: list[str]) -> str:
        return truncate_text(", ".join(map(format_path, sorted(paths))), 150)

    if paths := list(tables[Finding.RESTORED]):
        messages["restored"] = f"The trial overwrote or deleted {format_paths(paths)}. Your version has been restored."
        if not workspace.is_temporary:
            messages["restored"] += f" {_VERSION_LOCATION}."
    if paths := list(tables[Finding.REMOVED]):
        messages["removed"] = f"The trial created {format_paths(paths)}, which has been removed again."
    if paths := list(tables[Finding.SERIALIZED]):
        subject = "Trials would read" if workspace.is_temporary else "Trials read"
        messages["serialized"] = (
            f"{subject} {format_paths(paths)} after another has written it, so they take turns, and each starts "
            f"without it. {_VERSION_LOCATION}. For full speed, {_OWN_DIRECTORY_ADVICE}."
        )
    elif (paths := list(tables[Finding.RELOCATED])) and not workspace.is_temporary:
        messages["relocated"] = (
            f"Trials write {format_paths(paths)}, so each waits there until the last to write it has ended. "
            f"{_VERSION_LOCATION}. For full speed, {_OWN_DIRECTORY_ADVICE}."
        )
    for path, copy_path in () if workspace.is_temporary else tables[Finding.SHARED_CONTENT].items():
        messages[copy_path] = f"What several trials had written to {format_path(path)} is now in {copy_path}"
    for path, backup_path in tables[Finding.NOT_RESTORED].items():
        if os.path.lexists(backup_path):
            messages[backup_path] = (
                f"{format_path(path)} was not restored, as another program wrote it too or it cannot be written. "
                f"The version from before the trial is {backup_path}"
            )
    for reason in tables[Finding.FALLBACK]:
        messages["fallback"] = (
            f"hpo sees only the files that Python, torch.save and safetensors open, because {reason}. It cannot "
            "protect those that a shell or other native code writes, unless trial.outputs names them."
        )
    for description in tables[Finding.UNSEEN_PROCESS]:
        messages[description] = (
            f"hpo cannot see the files of {description}, so it protects only those that trial.outputs names."
        )
    return messages
