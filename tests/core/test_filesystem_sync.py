"""Syncing files on platforms and file systems with limited support."""

import errno
import fcntl
import os

import pytest

import hpo_cli
from helpers.inspection import get_statuses
from helpers.project import PBT_MANIFEST, TRAINER_SOURCE
from hpo_cli.core import filesystem


@pytest.mark.extended
def test_run_tolerates_unsupported_directory_fsync(project, monkeypatch):
    real_fsync = os.fsync

    def sync_files_only(descriptor):
        if os.path.isdir(descriptor):
            raise OSError(errno.EINVAL, "Invalid argument")
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_files_only)
    project.write_experiment(TRAINER_SOURCE, PBT_MANIFEST, resources={"backend": "inline"})
    result = hpo_cli.run(project.path / "hpo.yaml", project.path / "run")
    assert set(get_statuses(result)) == {"completed"}


def test_macos_full_fsync_falls_back_to_fsync(project, monkeypatch):
    full_fsync_command = 51
    calls = []

    def record_fcntl(descriptor, command):
        calls.append(command)
        if os.path.isdir(descriptor):
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", full_fsync_command, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", record_fcntl)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    filesystem.sync_path(project.write_file("file", ""))
    filesystem.sync_path(project.path)
    assert calls == [full_fsync_command, full_fsync_command, "fsync"]
