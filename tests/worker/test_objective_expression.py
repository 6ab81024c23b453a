"""Objectives that are expressions of several metrics."""

import pytest

from helpers.commands import tune_command
from helpers.project import SEARCH_MANIFEST, resolve_manifest
from hpo_cli import UsageError

SUM_OBJECTIVE = {"metric": None, "expr": "a + b"}
EPOCH_LOOP = "for epoch, (a, b) in enumerate([(5, 30), (1, 10), (2, 20)], 1):\n    "
CSV_SOURCE = "import os; open(os.environ['HPO_TRIAL_DIR'] + '/m.csv', 'w').write('a,b\\n5,30\\n1,10\\n2,20\\n')"


def tune_once(project, source, objective=SUM_OBJECTIVE, max_steps=None, **options):
    training = {"max_trials": 1, "max_steps": max_steps}
    return tune_command(project, source, "python train.py {args}", objective=objective, training=training, **options)


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        (EPOCH_LOOP + "print({'a': a, 'b': b, 'epoch': epoch})", {}, [35, 11, 22]),
        (EPOCH_LOOP + "print(f'epoch {epoch} b={b}'); print(f'epoch {epoch} a={a}')", {}, [35, 11, 22]),
        (EPOCH_LOOP + "print(f'a={a}')\nprint('b=100')", {}, [105, 101, 102]),
        (EPOCH_LOOP + "print(f'a={a} b={b}')", {"max_steps": 2}, [35, 11]),
        (CSV_SOURCE, {"trial": {"metrics_from": "{trial_dir}/m.csv"}}, [35, 11, 22]),
    ],
    ids=["one line", "separate lines", "constant operand", "max_steps", "file"],
)
def test_command_operands_are_paired_by_step(project, source, options, expected):
    result = tune_once(project, source, **options)
    assert [report.metrics["a + b"] for report in result.curves[0]] == expected
    assert result.best.value == expected[-1]


def test_missing_operand_is_named(project):
    result = tune_once(project, "print('a=1 c=2')", exit_code=1)
    assert "never reported b, which objective.expr needs" in result.trials[0].error


def test_function_objectives_may_use_parameters_and_quoted_names(project):
    source = "def objective(params): return {'val/a': 2, 'b': 3}"
    objectives = [{"expr": "`val/a` + x", "goal": "minimize"}, {"expr": "`val/a` * b", "goal": "maximize"}]
    trial = project.run_experiment(source, objective=objectives, training={"max_trials": 1}).trials[0]
    assert trial.values == [2 + trial.params["x"], 6]


@pytest.mark.parametrize(
    ("objective", "message"),
    [({"expr": "a +"}, "cannot be read"), ({"expr": "x"}, "names no metric"), ({"expr": "a", "metric": "b"}, "either")],
)
def test_invalid_expression_is_rejected(objective, message):
    with pytest.raises(UsageError, match=message):
        resolve_manifest(SEARCH_MANIFEST | {"objective": objective | {"goal": "minimize"}})
