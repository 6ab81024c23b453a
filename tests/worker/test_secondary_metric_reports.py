"""Reading the metrics of further objectives and outcome constraints."""

import pytest

from helpers.multi_objective import GRID_MANIFEST, LATENCY_OBJECTIVE, LOSS_OBJECTIVE

COMMAND_MANIFEST = GRID_MANIFEST | {"trial": {"command": "python train.py {x}"}}
SCRIPT_PREFIX = "import sys\nx = int(sys.argv[1])\n"


@pytest.mark.parametrize(
    "script",
    [
        "for epoch in (1, 2): print(f'epoch {epoch} loss={epoch / x} ms={x}')",
        "print(f'The model takes ms: {x}.0 per batch')\nfor epoch in (1, 2): print(f'epoch {epoch} loss={epoch / x}')",
        "for epoch in (1, 2): print(f'epoch {epoch} loss {epoch / x}'); print('timing: ms', x + 2 - epoch)",
        "for epoch in (1, 2): print('{\"loss\": %f}' % (epoch / x))\nprint('{\"ms\": %d}' % x)",
    ],
    ids=["same-line", "before", "interleaved", "after"],
)
def test_secondary_metric_is_read_from_any_line(project, script):
    result = project.run_experiment(SCRIPT_PREFIX + script, COMMAND_MANIFEST, constraints=["ms <= 2"])
    assert result.best.params == {"x": 2}


def test_ambiguous_secondary_metric_aborts_run(project):
    script = SCRIPT_PREFIX + "print(f'loss={x}')\nprint(f'train ms={x} val ms={2 * x}')"
    objectives = [LOSS_OBJECTIVE, LATENCY_OBJECTIVE]
    assert len(project.run_experiment(script, COMMAND_MANIFEST, objective=objectives, exit_code=1).trials) == 1
    assert "`ms` matches different things" in project.last_process.stdout + project.last_process.stderr


def test_secondary_objectives_use_primary_best_step(project):
    source = """
        def objective(params):
            yield from ({"loss": loss, "ms": ms, "peak": ms} for loss, ms in [(3, 9), (1, 5), (2, 7)])
            yield {"size": 4}
    """
    objectives = [
        LOSS_OBJECTIVE | {"aggregate": "best"},
        LATENCY_OBJECTIVE,
        {"metric": "size", "goal": "minimize"},
        {"metric": "peak", "goal": "maximize", "aggregate": "mean"},
    ]
    result = project.run_experiment(source, GRID_MANIFEST, objective=objectives)
    assert result.best.metrics == pytest.approx({"loss": 1, "ms": 5, "size": 4, "peak": 7})
