"""List and delete the files that trials saved, without leaving the run directory.

No function here follows a symbolic link or enters another file system. Paths are relative to the run directory.
"""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.worker.job import CHECKPOINT_NAME

_AUXILIARY_ROLES = ("confirm", "test", "restore", "probe")
_PARENT_DIRECTORIES = ("trials", *_AUXILIARY_ROLES, "earlier", *(f"earlier/{role}" for role in _AUXILIARY_ROLES))
_TRIAL_DIRECTORY_PATTERN = re.compile(r"([0-9]+)(?:-[0-9]+)*")
_DISCARDED_CHECKPOINT_NAME = ".hpo-discarded-checkpoint"


@dataclass
class TrialFiles:
    """A selection of the entries under the `directory` of one trial."""

    trial_number: int
    directory: str
    files: dict[str, os.stat_result] = field(default_factory=dict)
    """The status of each entry that is not a directory, by its path from `directory`."""
    subdirectories: list[str] = field(default_factory=list)
    """Paths from `directory`, each after its parent."""


def scan_trial_directories(run_path: Path) -> tuple[list[TrialFiles], list[str]]:
    """Return the content of every trial's directories, and the paths that were skipped as links or mount points."""
    device = run_path.stat().st_dev
    skipped_paths: list[str] = []

    def is_local_directory(path: str) -> bool:
        try:
            status = os.lstat(f"{run_path}/{path}")
        except OSError:
            return False
        if stat.S_ISLNK(status.st_mode) or status.st_dev != device:
            skipped_paths.append(path)
            return False
        return stat.S_ISDIR(status.st_mode)

    trial_directories = []
    for parent in _PARENT_DIRECTORIES:
        if os.path.dirname(parent) in skipped_paths or not is_local_directory(parent):
            continue
        for name in os.listdir(run_path / parent):
            match = _TRIAL_DIRECTORY_PATTERN.fullmatch(name)
            if match and is_local_directory(f"{parent}/{name}"):
                trial_files = TrialFiles(int(match[1]), f"{parent}/{name}")
                _collect_entries(run_path, trial_files, is_local_directory)
                trial_directories.append(trial_files)
    return sorted(trial_directories, key=lambda entry: (entry.trial_number, entry.directory)), skipped_paths


def _collect_entries(run_path: Path, trial_files: TrialFiles, is_local_directory: Callable[[str], bool]) -> None:
    """Add everything under the directory of `trial_files` to it. An unreadable subdirectory is left out."""
    pending_prefixes = [""]
    while pending_prefixes:
        prefix = pending_prefixes.pop()
        with suppress_and_log(OSError), os.scandir(f"{run_path}/{trial_files.directory}/{prefix}") as entries:
            for entry in entries:
                path = prefix + entry.name
                if not entry.is_dir(follow_symlinks=False):
                    trial_files.files[path] = entry.stat(follow_symlinks=False)
                elif is_local_directory(f"{trial_files.directory}/{path}"):
                    trial_files.subdirectories.append(path)
                    pending_prefixes.append(f"{path}/")


def find_linked_trial_numbers(
    run_path: Path, trial_directories: Iterable[TrialFiles], trial_numbers: Collection[int]
) -> set[int]:
    """Return the other trials into whose directories those with `trial_numbers` have symbolic links, transitively."""
    real_run_path = run_path.resolve()
    number_by_directory = {}
    link_paths = defaultdict[int, list[Path]](list)
    for entry in trial_directories:
        directory = real_run_path / entry.directory
        number_by_directory[directory] = entry.trial_number
        link_paths[entry.trial_number] += [
            directory / path for path, status in entry.files.items() if stat.S_ISLNK(status.st_mode)
        ]
    reached_numbers = set(trial_numbers)
    pending_numbers = list(trial_numbers)
    while pending_numbers:
        for link_path in link_paths[pending_numbers.pop()]:
            # The first target may itself be a link, or lie behind one, in a third trial's directory.
            first_target = Path(os.path.normpath(link_path.parent / link_path.readlink()))
            for target in (first_target, first_target.parent.resolve(), link_path.resolve()):
                numbers = {
                    number_by_directory[path] for path in (target, *target.parents) if path in number_by_directory
                }
                pending_numbers += numbers - reached_numbers
                reached_numbers |= numbers
    return reached_numbers.difference(trial_numbers)


def delete_trial_files(run_path: Path, selection: TrialFiles) -> list[str]:
    """Delete the files in `selection`, and its subdirectories that are then empty. Return the error messages."""
    file_paths = list(selection.files)
    subdirectories = selection.subdirectories
    errors = []
    if CHECKPOINT_NAME in subdirectories:
        # A runner would load a partly deleted checkpoint, so it is first given a name that no runner reads.
        new_name = f"{_DISCARDED_CHECKPOINT_NAME}-{os.urandom(4).hex()}"
        try:
            with _open_directory(run_path, selection.directory) as descriptor:
                os.rename(CHECKPOINT_NAME, new_name, src_dir_fd=descriptor, dst_dir_fd=descriptor)
        except OSError as error:
            return [f"{selection.directory}/{CHECKPOINT_NAME}: {error.strerror}"]
        checkpoint_prefix = re.compile(rf"\A{CHECKPOINT_NAME}(?=/|\Z)")
        file_paths = [checkpoint_prefix.sub(new_name, path) for path in file_paths]
        subdirectories = [checkpoint_prefix.sub(new_name, path) for path in subdirectories]

    for path in file_paths:
        try:
            _remove_entry(run_path, f"{selection.directory}/{path}", os.unlink)
        except FileNotFoundError:
            continue
        except OSError as error:
            errors.append(f"{selection.directory}/{path}: {error.strerror}")
    for path in reversed(subdirectories):
        with suppress(OSError):  # It still contains a log, or a file whose error is reported.
            _remove_entry(run_path, f"{selection.directory}/{path}", os.rmdir)
    return errors


def _remove_entry(run_path: Path, path: str, remove: Callable[..., None]) -> None:
    parent, name = os.path.split(path)
    with _open_directory(run_path, parent) as descriptor:
        remove(name, dir_fd=descriptor)


@contextmanager
def _open_directory(run_path: Path, path: str) -> Iterator[int]:
    """Yield a descriptor of the directory `path`. Raises OSError if any component has become a symbolic link."""
    with ExitStack() as stack:
        descriptor = os.open(run_path, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        for name in path.split("/"):
            descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            stack.callback(os.close, descriptor)
        yield descriptor
