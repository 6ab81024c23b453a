"""Selecting a backend whose optional dependency is not installed."""

import subprocess
import sys

from helpers.project import PBT_MANIFEST, TRAINER_SOURCE


def test_missing_ray_error_gives_install_command(project):
    project.write_experiment(TRAINER_SOURCE, PBT_MANIFEST, resources={"backend": "ray"})
    script = "import sys, hpo_cli.cli; sys.modules['ray'] = None; hpo_cli.cli.main()"
    command = [sys.executable, "-c", script, "run", "hpo.yaml"]
    process = subprocess.run(command, cwd=project.path, capture_output=True, text=True)
    assert process.returncode == 2
    assert "pip install '.[ray]'" in process.stderr
    assert not (project.path / "runs").exists()
