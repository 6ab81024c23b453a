"""Expanding a command template into arguments."""

import pytest

from helpers.commands import tune_command
from hpo_cli.worker.template import expand_arguments, split_command


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run {args}", ["--n=100", "--x=0.0", "--name=a b; rm", "--yes=True", "--no-amp"]),
        ("run {overrides}", ["n=100", "x=0.0", "name='a b; rm'", "none=null", "yes=True", "--no-amp"]),
        ("run --name {name} -n{n} {amp} {quiet}", ["--name", "a b; rm", "-n100", "--no-amp"]),
        ("run --off={off} --off {off} --next {x}", ["--next", "0.0"]),
        ("run {{x}} ${HOME} ${a.${b}} 'two {seed}'", ["{x}", "${HOME}", "${a.${b}}", "two 7"]),
        ("run -1 {off} -- {off}", ["-1", "--"]),
    ],
)
def test_expansion_of_values_flags_and_inactive_params(command, expected):
    params = {"n": 100, "x": 0.0, "name": "a b; rm", "none": None, "yes": True, "amp": False, "quiet": False}
    flags = {"amp": ("--no-amp", "--amp"), "quiet": ("", "--quiet")}
    assert expand_arguments(split_command(command), params, {"seed": 7}, flags) == ["run", *expected]


def test_inactive_param_named_seed_is_dropped(project):
    space = {"on": {"values": [False, True]}, "seed": {"values": [1], "when": {"on": True}}}
    source = "import sys; print('loss:', len(sys.argv))"
    result = tune_command(project, source, "python train.py {on} --seed={seed}", search_space=space)
    assert {trial.params["on"]: trial.value for trial in result.trials} == {False: 2, True: 3}


CONDITIONAL_SPACE = {"deep": {"values": [0, 1]}, "a": {"values": [1]}, "b": {"values": [2], "when": {"deep": 1}}}


def test_inactive_list_item_is_removed_alone(project):
    source = "import json, sys; print('loss:', sum(json.loads(sys.argv[2].removeprefix('--hidden='))))"
    trial = {"command": "python train.py {deep} --hidden=[{a},{b}]"}
    result = project.run_experiment(source, trial=trial, search_space=CONDITIONAL_SPACE)
    assert {(trial.params["deep"], trial.value) for trial in result.trials} == {(0, 1), (1, 3)}


def test_argument_mixing_active_and_inactive_is_rejected(project):
    trial = {"command": "python train.py {deep} --shape={a}x{b}"}
    project.write_experiment("", trial=trial, search_space=CONDITIONAL_SPACE)
    error = project.run_cli("validate", "hpo.yaml", exit_code=2).stderr
    assert "left out when b is inactive, and a with it" in error
