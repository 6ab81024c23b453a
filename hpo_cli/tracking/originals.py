"""Preserves a user's file before a trial changes it, and restores it afterwards.

Where possible, the original inode is hard-linked into the backup directory and the trial works on another inode. That
takes no time or space, keeps the owner, permissions and other links, and can be undone on a full disk. Each step is
atomic, so a backup that exists is complete.
"""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Callable

from hpo_cli.core.filesystem import sync_path


def preserve_original(path: str, backup_path: str) -> None:
    """Hard-link `path` to `backup_path`, or copy it there. Raises OSError if neither is possible."""
    link_or_copy(path, backup_path)
    if not os.path.islink(backup_path) and not is_same_file(path, backup_path):
        sync_path(backup_path)


def detach_inode(path: str, keeps_content: bool) -> None:
    """Give `path` an inode of its own, so that writing to it leaves its other hard links unchanged."""

    def create_empty_file(temporary_path: str) -> None:
        open(temporary_path, "xb").close()
        shutil.copymode(path, temporary_path)

    if keeps_content:
        _copy_atomically(path, path)
    else:
        _create_atomically(path, create_empty_file)


def replace_link_with_copy(path: str, backup_path: str) -> None:
    """Make `backup_path` a copy, for a `path` that must be written in place."""
    _copy_atomically(path, backup_path)
    sync_path(backup_path)


def restore_original(backup_path: str, path: str, inode: int) -> None:
    """Move `backup_path` back to `path`. If `path` still has the original `inode`, restore its content in place."""
    if is_same_file(backup_path, path):
        os.unlink(backup_path)
    elif has_inode(path, inode) and not os.path.islink(path):
        shutil.copy2(backup_path, path)
        sync_path(path)
        os.unlink(backup_path)
    else:
        move_file(backup_path, path)


def has_inode(path: str, inode: int) -> bool:
    return os.path.lexists(path) and os.lstat(path).st_ino == inode


def is_same_file(first_path: str, second_path: str) -> bool:
    try:
        return os.path.samestat(os.lstat(first_path), os.lstat(second_path))
    except OSError:
        return False


def link_or_copy(source_path: str, destination_path: str) -> None:
    os.makedirs(os.path.dirname(destination_path), exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(destination_path)
    try:
        os.link(source_path, destination_path, follow_symlinks=False)
    except OSError:  # Another file system, one without hard links, or another user's file.
        _copy_atomically(source_path, destination_path)


def copy_file(source_path: str, destination_path: str) -> None:
    os.makedirs(os.path.dirname(destination_path), exist_ok=True)
    _copy_atomically(source_path, destination_path)
    sync_path(destination_path)


def move_file(source_path: str, destination_path: str) -> None:
    os.makedirs(os.path.dirname(destination_path), exist_ok=True)
    if not is_same_file(source_path, destination_path):  # A rename between two links to one inode does nothing.
        try:
            os.replace(source_path, destination_path)
            return
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        _copy_atomically(source_path, destination_path)
        if not os.path.islink(destination_path):
            sync_path(destination_path)
    os.unlink(source_path)


def _copy_atomically(source_path: str, destination_path: str) -> None:
    def create_copy(temporary_path: str) -> None:
        shutil.copy2(source_path, temporary_path, follow_symlinks=False)
        status = os.lstat(source_path)
        with contextlib.suppress(PermissionError):  # Only root can keep another user's ownership.
            os.lchown(temporary_path, status.st_uid, status.st_gid)

    _create_atomically(destination_path, create_copy)


def _create_atomically(path: str, create_file: Callable[[str], None]) -> None:
    """Call `create_file` with a temporary path that only this user can reach, and rename the result to `path`."""
    with tempfile.TemporaryDirectory(prefix=".hpo-", dir=os.path.dirname(path)) as directory:
        temporary_path = os.path.join(directory, "file")
        create_file(temporary_path)
        os.replace(temporary_path, path)
