"""`hpo run` under unusual process conditions."""

import subprocess

import pytest

from helpers.inspection import get_statuses
from helpers.project import QUADRATIC_SOURCE


@pytest.mark.slow
def test_run_works_with_closed_streams(project):
    project.write_experiment(QUADRATIC_SOURCE)
    subprocess.run("hpo run hpo.yaml --run-dir run 2>&- <&-", shell=True, cwd=project.path, check=True)
    assert get_statuses(project.load_result()) == ["completed"] * 6
