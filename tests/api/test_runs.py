"""The Python interface: `hpo_cli.run`, `hpo_cli.load` and `hpo_cli.replay`."""

import os
import random
import re
import subprocess
import sys

import numpy
import pytest

import hpo_cli
from helpers.project import QUADRATIC_SOURCE, REPOSITORY_ROOT, SEARCH_MANIFEST, get_decisions

INLINE_MANIFEST = SEARCH_MANIFEST | {"resources": {"backend": "inline"}}


def report_pid(params):
    return {"loss": params["x"], "pid": os.getpid()}


@pytest.mark.slow
def test_run_matches_cli(project, monkeypatch):
    expected = get_decisions(project.run_experiment(QUADRATIC_SOURCE))
    monkeypatch.chdir(project.path)
    assert get_decisions(hpo_cli.run("hpo.yaml")) == expected
    assert get_decisions(hpo_cli.run(SEARCH_MANIFEST, "dict")) == expected
    assert get_decisions(hpo_cli.run(INLINE_MANIFEST, project.path / "inline")) == expected
    assert get_decisions(hpo_cli.load("runs/hpo-1")) == expected


def test_inline_run_restores_calling_process(project):
    original_directory = os.getcwd()
    original_environment = dict(os.environ)
    trial = {"function": report_pid, "cwd": str(project.path)}
    result = hpo_cli.run(INLINE_MANIFEST | {"trial": trial}, project.path / "run")
    assert result.best.metrics["pid"] == os.getpid()
    assert os.getcwd() == original_directory
    assert dict(os.environ) == original_environment


def test_run_raises_on_errors(project, monkeypatch):
    monkeypatch.chdir(project.path)
    with pytest.raises(hpo_cli.UsageError, match="must be a path or a dict, not a function"):
        hpo_cli.run(lambda params: 0)
    with pytest.raises(hpo_cli.UsageError, match="did you mean `engine`"):
        hpo_cli.run({"engin": "tpe"})
    project.write_file("train.py", "def objective(params): raise ValueError('user error')")
    with pytest.raises(hpo_cli.HpoError, match="ValueError: user error"):
        hpo_cli.run(SEARCH_MANIFEST, "run")
    assert hpo_cli.load("run").best is None


@pytest.mark.slow
def test_inline_run_resumes_from_cli(project):
    sections = "{'trial': {'function': objective}, 'search_space': {'x': {'values': numpy.arange(9)}}}"
    call = f"hpo_cli.run({INLINE_MANIFEST!r} | {sections}, 'run')"
    source = f"import hpo_cli, numpy\n{QUADRATIC_SOURCE}\nif __name__ == '__main__':\n    {call}"
    subprocess.run([sys.executable, project.write_file("tune.py", source)], cwd=project.path, check=True, timeout=120)
    project.run_cli("run", "run", "--set", "training.max_trials=8")
    assert [trial.status for trial in project.load_result().trials] == ["completed"] * 8


def test_printed_next_steps_run_in_python(project, monkeypatch):
    monkeypatch.chdir(project.path)
    result = hpo_cli.run(INLINE_MANIFEST | {"trial": {"function": lambda params: params["x"] + random.random()}})
    summary = result._repr_mimebundle_()["text/plain"]
    replay_call = re.search(r"hpo_cli\.replay\(.*\)", summary)[0]
    confirm_call = re.search(r"To confirm it: (.*)", summary)[1]
    replay = eval(replay_call)
    assert (replay.trial, replay.value, replay.recorded_value) == (result.best.trial, *[result.best.value] * 2)
    assert len(eval(confirm_call).finalists) == 3


def test_replay_applies_seed_and_overrides(project, monkeypatch):
    monkeypatch.chdir(project.path)
    trial = {"function": lambda params: {"loss": params["x"], "seed": int(os.environ["HPO_SEED"])}}
    hpo_cli.run(INLINE_MANIFEST | {"trial": trial}, "run")
    assert hpo_cli.replay("run", 2, seed=7, overrides={"x": 1e-5}).metrics == {"loss": 1e-5, "seed": 7}
    with pytest.raises(hpo_cli.UsageError, match="trial must be an integer from 0"):
        hpo_cli.replay("run", -1)


def test_overrides_keep_their_types(project, monkeypatch):
    monkeypatch.chdir(project.path)
    overrides = {"search_space.x": {"values": [1e-7, "1", None, "a: b"]}, "engine": "grid", "seed": numpy.int64(3)}
    result = hpo_cli.run(INLINE_MANIFEST | {"trial": {"function": lambda params: 0}}, overrides=overrides)
    assert [trial.params["x"] for trial in result.trials] == [1e-7, "1", None, "a: b"]


def test_progress_is_printed_on_request(project, capsys):
    manifest = INLINE_MANIFEST | {"trial": {"function": lambda params: params["x"]}}
    hpo_cli.run(manifest, project.path / "silent")
    assert capsys.readouterr().err == ""
    hpo_cli.run(manifest, project.path / "verbose", progress=True)
    assert "6/6 trials" in capsys.readouterr().err


@pytest.mark.slow
def test_manual_examples_run(project, monkeypatch):
    monkeypatch.chdir(project.path)
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/python.md").read_text(), re.DOTALL)
    namespace = {"__name__": "__main__"}
    exec("".join(blocks), namespace)
    assert namespace["result"].best.value > 0.95
    assert hpo_cli.load("runs/external").best.value > 0.95
    assert namespace["study"].best_value < 0.1
