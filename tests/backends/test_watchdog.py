"""The watchdog terminates every worker when the runner dies."""

import psutil
import pytest

from helpers.project import is_process_alive, wait_until
from helpers.sources import SPAWNING_SOURCE, TRIAL_KINDS


@pytest.mark.parametrize("trial_section", TRIAL_KINDS)
@pytest.mark.extended
def test_no_process_survives_runner_sigkill(project, trial_section):
    project.write_experiment(SPAWNING_SOURCE, trial=trial_section, resources={"workers": 2})
    runner = project.start_cli()
    pids = project.wait_for_pids(6)
    pids += [child.pid for child in psutil.Process(runner.pid).children(recursive=True)]
    runner.kill()
    wait_until(lambda: not any(map(is_process_alive, pids)), timeout_seconds=10)
    assert project.load_result().status == "interrupted"
