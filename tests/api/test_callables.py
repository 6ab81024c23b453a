"""`hpo_cli.run` with a function or trainer that workers cannot import."""

import functools
import importlib.util
import json
import subprocess
import sys
import threading
from random import random
from types import SimpleNamespace

import numpy as np
import pytest

import hpo_cli
from helpers.project import PBT_MANIFEST, SEARCH_MANIFEST, TRAINER_SOURCE

INLINE_RESOURCES = {"backend": "inline"}


@pytest.fixture(autouse=True)
def change_to_project(project, monkeypatch):
    monkeypatch.chdir(project.path)


def run_function(function, run_dir="run", **sections):
    return hpo_cli.run(SEARCH_MANIFEST | {"trial": {"function": function}} | sections, run_dir)


def run_script(project, source):
    script = project.write_file("tune.py", source)
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return project.load_result()


@pytest.mark.slow
def test_script_passes_any_callable_without_main_guard(project):
    source = f"""
        from functools import partial
        import hpo_cli
        def add_offset(offset, params): return params["x"] + offset
        class Objective:
            def __init__(self, offset): self.offset = offset
            def __call__(self, params): return params["x"] + self.offset
        functions = [lambda params: params["x"], partial(add_offset, 1), Objective(2), Objective(3).__call__]
        function = partial(lambda functions, params: sum(function(params) for function in functions), functions)
        hpo_cli.run({SEARCH_MANIFEST!r} | {{"trial": {{"function": function}}}}, "run")
    """
    trials = run_script(project, source).trials
    assert [trial.value for trial in trials] == pytest.approx([4 * trial.params["x"] + 6 for trial in trials])


@pytest.mark.slow
def test_function_has_callers_precision(project):
    source = f"""
        import torch
        import hpo_cli
        torch.set_default_dtype(torch.float64)
        function = lambda params: torch.ones(1).element_size()
        hpo_cli.run({SEARCH_MANIFEST!r} | {{"trial": {{"function": function}}}}, "run")
    """
    assert {trial.value for trial in run_script(project, source).trials} == {8}


@pytest.mark.slow
def test_script_function_sees_callers_state_and_modules(project):
    project.write_file("library/scaling.py", "def scale(value): return 2 * value")
    source = f"""
        import functools, pickle, sys
        import hpo_cli
        sys.path.append("library")
        import scaling
        class Model: pass
        offset = 0
        @functools.cache
        def count_down(count): return count and count_down(count - 1) + 1
        def objective(params):
            pickle.dumps(Model())
            return scaling.scale(offset) + count_down(3)
        if __name__ == "__main__":
            offset = 10
            hpo_cli.run({SEARCH_MANIFEST!r} | {{"trial": {{"function": objective}}}}, "run")
    """
    assert {trial.value for trial in run_script(project, source).trials} == {23}


@pytest.mark.slow
def test_unpicklable_script_function_is_imported(project):
    source = f"""
        import threading, hpo_cli
        lock = threading.Lock()
        def objective(params):
            with lock: return params["x"]
        if __name__ == "__main__":
            hpo_cli.run({SEARCH_MANIFEST!r} | {{"trial": {{"function": objective}}}}, "run")
    """
    assert run_script(project, source).status == "finished"


@pytest.mark.slow
def test_trainer_from_script_runs_pbt(project):
    call = f"hpo_cli.run({PBT_MANIFEST!r} | {{'trial': {{'trainer': Trainer}}}}, 'run')"
    assert run_script(project, f"import hpo_cli\n{TRAINER_SOURCE}\n{call}").best.metrics["intervals"] == 5


def test_data_is_saved_once_and_isolated_between_trials(project):
    data = np.ones(1_000_000)

    def objective(params):
        data[:] += 1
        return data.sum()

    result = run_function(objective, resources={"workers": 2})
    assert {trial.value for trial in result.trials} == {2_000_000}
    assert data.sum() == 1_000_000
    sizes = {path.name: path.stat().st_size for path in (project.path / "run").rglob("*")}
    assert sizes.pop("callable.pkl") < 1.01 * data.nbytes
    assert sum(sizes.values()) < 0.05 * data.nbytes
    assert (project.path / "run/callable.pkl").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("resources", [{"workers": 1}, INLINE_RESOURCES], ids=["local", "inline"])
@pytest.mark.extended
def test_changed_callable_outdates_results(resources):
    def create_objective(offset):
        return lambda params: params["x"] + offset

    first_result = run_function(create_objective(0), resources=resources)
    assert run_function(create_objective(0), resources=resources).trials == first_result.trials
    with pytest.warns(UserWarning, match="trial.function has changed"):
        result = run_function(create_objective(10), resources=resources)
    assert result.best.value == first_result.best.value + 10
    outdated_trials = [trial for trial in result.trials if trial.outdated]
    assert outdated_trials == [trial for trial in result.trials if trial.value < 10] != []
    with pytest.warns(UserWarning, match="trial.function has changed since trial"):
        assert hpo_cli.replay("run", outdated_trials[0].trial).value == outdated_trials[0].value + 10


def test_objects_in_args_arrive_unchanged_and_are_not_journaled(project):
    def objective(params):
        return params["data"]["train"].sum() * params["scale"]

    args = {"data": {"train": np.full(10, 0.375)}, "scale": 2}
    assert hpo_cli.run(SEARCH_MANIFEST | {"trial": {"function": objective, "args": args}}, "run").best.value == 7.5
    assert "0.375," not in (project.path / "run/journal.jsonl").read_text()


def test_function_with_keyword_parameters_is_rejected():
    with pytest.raises(hpo_cli.UsageError, match=r"lambda params: train\(\*\*params\)"):
        run_function(lambda x, y: 0)


@pytest.mark.slow
def test_edit_to_imported_module_outdates_results(project):
    source = f"""
        import hpo_cli, model
        hpo_cli.run({SEARCH_MANIFEST!r} | {{"trial": {{"function": lambda params: model.SCORE}}}}, "run")
    """
    for score in (1, 100):
        project.write_file("model.py", f"SCORE = {score}")
        assert run_script(project, source).best.value == score


def test_module_that_was_loaded_from_a_path_is_sent_by_value(project, monkeypatch):
    path = project.write_file("configs/small.py", "WIDTH = 7\ndef get_width(): return WIDTH")
    spec = importlib.util.spec_from_file_location("loaded_config", path)
    config = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, config)
    spec.loader.exec_module(config)
    get_width = config.get_width
    assert run_function(lambda params: get_width() + config.WIDTH).best.value == 14


@pytest.mark.slow
def test_command_line_continues_and_replays(project):
    run_function(functools.partial(lambda offset, params: params["x"] + offset, 5))
    output = project.run_cli("run", "run", "--set", "confirm.top=2", "--json").stdout
    assert len(json.loads(output)["finalists"]) == 2
    assert "the same as the recorded" in project.run_cli("replay", "run").stdout
    (project.path / "run/callable.pkl").unlink()
    assert "pass the callable to hpo_cli.run again" in project.run_cli("run", "run", exit_code=2).stderr


def test_generators_behave_as_in_an_imported_function():
    seeded_generator = np.random.default_rng(0)
    result = run_function(lambda params: {"loss": random(), "own": seeded_generator.random()})
    assert len({trial.value for trial in result.trials}) == 6
    assert {trial.metrics["own"] for trial in result.trials} == {np.random.default_rng(0).random()}


@pytest.mark.slow
def test_failure_shows_source_and_fixed_function_continues():
    with pytest.raises(hpo_cli.HpoError) as error_info:
        run_function(lambda params: params["missing"])
    assert 'lambda params: params["missing"]' in str(error_info.value)
    assert "pass the function to hpo_cli.run again, with run_dir='run'" in str(error_info.value)
    with pytest.warns(UserWarning):
        assert {trial.status for trial in run_function(lambda params: params["x"]).trials} == {"completed"}


def test_unpicklable_callable_is_named_and_runs_inline(project):
    session = SimpleNamespace(lock=threading.Lock())
    calls = []

    def objective(params):
        with session.lock:
            calls.append(params)
        return params["x"]

    with pytest.raises(hpo_cli.UsageError, match=r"refers to `session\.lock`, a _thread\.lock"):
        run_function(objective)
    assert not (project.path / "run").exists()
    assert [trial.params for trial in run_function(objective, resources=INLINE_RESOURCES).trials] == calls
    with pytest.raises(hpo_cli.UsageError, match="could not be pickled"):
        hpo_cli.run("run")


def test_optuna_objective_is_pointed_to_sampler():
    def objective(trial):
        return trial.suggest_float("x", 0, 1)

    with pytest.raises(hpo_cli.UsageError, match=r"hpo_cli\.OptunaSampler"):
        hpo_cli.run(objective)
    with pytest.raises(hpo_cli.UsageError, match=r"hpo_cli\.OptunaSampler"):
        run_function(objective, search_space={})
    with pytest.raises(hpo_cli.HpoError, match=r"hpo_cli\.OptunaSampler"):
        run_function(objective, resources=INLINE_RESOURCES)
