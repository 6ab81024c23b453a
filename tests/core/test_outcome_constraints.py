"""Outcome constraints in a real run."""

import pytest

from helpers.multi_objective import GRID_MANIFEST


@pytest.mark.extended
def test_unreported_metric_aborts_until_constraint_changes(project):
    source = "def objective(params):\n    return {'loss': -params['x'], 'ms': params['x']}"
    result = project.run_experiment(source, GRID_MANIFEST, constraints=["latency <= 2"], exit_code=1)
    assert len(result.trials) == 1
    output = project.last_process.stdout + project.last_process.stderr
    assert "reported no latency, which the constraint `latency <= 2` needs" in output

    project.run_cli("run", "run", "--set", "constraints=[ms < 1]", exit_code=1)
    assert project.load_result().best is None

    project.run_cli("run", "run", "--set", "constraints=[ms <= 3]")
    result = project.load_result()
    assert result.best.params == {"x": 3}
    assert len(result.trials) == 4
