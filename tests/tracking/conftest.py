import os
import shutil
import tempfile
from pathlib import Path

import pytest

from helpers.project import Project

# The capability to read any file lets `nobody` run an interpreter that is installed under root's home directory.
UNPRIVILEGED_LAUNCHER = """#!/bin/sh
chown -Rh nobody {root}
exec setpriv --reuid=nobody --clear-groups --inh-caps=+dac_read_search --ambient-caps=+dac_read_search {hpo} "$@"
"""


class UnprivilegedProject(Project):
    """A project in which `hpo` is found on PATH as the launcher above, rather than forked from the test."""

    def run_cli(self, *args, **options):
        return super().run_cli(*args, use_subprocess=True, **options)


@pytest.fixture
def project(request, monkeypatch):
    """A project with a private parent directory. The parameter is `seccomp`, `audit` or `unprivileged`."""
    variant = getattr(request, "param", "seccomp")
    root = Path(tempfile.mkdtemp(prefix="hpo-test-")).resolve()
    (root / "project").mkdir()
    monkeypatch.setenv("XDG_STATE_HOME", str(root / "state"))
    if variant == "audit":
        monkeypatch.setenv("HPO_FILE_TRACKING", "audit")
    project = Project(root / "project")
    if variant == "unprivileged" and os.geteuid() == 0:
        project = UnprivilegedProject(root / "project")
        launcher = project.write_file(
            "../state/bin/hpo", UNPRIVILEGED_LAUNCHER.format(root=root, hpo=shutil.which("hpo"))
        )
        launcher.chmod(0o755)
        monkeypatch.setenv("PATH", str(launcher.parent), prepend=os.pathsep)
        monkeypatch.setenv("HOME", str(root / "state"))
    yield project
    project.kill_processes()
    shutil.rmtree(root, ignore_errors=True)
