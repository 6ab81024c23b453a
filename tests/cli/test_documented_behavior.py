"""Promises of the manual's pages on runs and trials that no module's own tests cover."""

import json
import os

import pytest

from helpers.project import PBT_MANIFEST, QUADRATIC_SOURCE, SEARCH_MANIFEST
from hpo_cli.manifest.loading import load_manifest_file


def test_json_is_printed_when_run_fails(project):
    project.write_experiment("print('noise')\ndef objective(params): raise ValueError('broken')")
    process = project.run_cli("run", "hpo.yaml", "--json", exit_code=1)
    assert {trial["status"] for trial in json.loads(process.stdout)["trials"]} == {"failed"}


def test_trial_env_overrides_master_port(project):
    trial = {"command": "sh train.py {x}", "env": {"MASTER_PORT": 1234}}
    assert project.run_experiment("echo loss=$MASTER_PORT", trial=trial, training={"max_trials": 1}).best.value == 1234


def test_added_config_takes_omitted_value_from_best_trial_and_is_not_pruned(project):
    sections = {
        "trial": {"command": "sh train.py {x} {y}"},
        "search_space": {"x": {"min": 0.0, "max": 9.0}, "y": {"min": 0.0, "max": 1.0}},
        "early_stopping": {"method": "asha", "min_steps": 1},
        "training": {"max_trials": 4, "max_steps": 3},
    }
    best = project.run_experiment("for i in 1 2 3; do echo epoch $i loss=$1; done", **sections).best
    project.run_cli("add", "run", "x=9")
    assert project.run_cli("run", "run", "--quiet").stderr == ""
    added_trial = project.load_result().trials[-1]
    assert added_trial.params == {"x": 9, "y": best.params["y"]}
    assert added_trial.status == "completed"


def test_replay_and_best_leave_results_of_multiple_objectives_unchanged(project):
    objectives = [{"metric": name, "goal": "minimize"} for name in ("loss", "size")]
    sections = {"trial": {"command": "sh train.py {x}"}, "objective": objectives, "training": {"max_trials": 1}}
    result = project.run_experiment("echo loss=1 size=2", **sections)
    project.run_cli("replay", "run", "--seed", "3")
    assert project.load_result() == result
    assert list(map(float, project.run_cli("best", "run", "--format", "value").stdout.split())) == [1, 2]


def test_deleted_input_and_changed_library_files_outdate_nothing(project, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HF_HOME", str(cache_directory := tmp_path_factory.mktemp("cache")))
    names = ["data.csv", ".git/HEAD", "env/site-packages/library.py", str(cache_directory / "model.bin")]
    paths = [project.write_file(name, "1") for name in names]
    source = f"cat {' '.join(names)} > /dev/null; echo loss=1"
    result = project.run_experiment(source, trial={"command": "sh train.py {x}"}, training={"max_trials": 1})
    paths[0].unlink()
    for path in paths[1:]:
        path.write_text("changed = 1")
    project.run_cli("run", "run")
    assert project.load_result().trials == result.trials
    assert not (project.path / "run/earlier").exists()


def test_inline_function_does_not_overwrite_user_file(project):
    path = project.write_file("model.pt", "original")
    source = "def objective(params):\n    with open('model.pt', 'w') as file: return file.write('trial')"
    project.run_experiment(source, resources={"backend": "inline"}, training={"max_trials": 1})
    assert path.read_text() == "original"


def test_dry_run_leaves_mlflow_store_to_mlflow(project):
    project.write_experiment("mkdir -p mlruns; touch mlruns/meta; echo loss=$1", trial={"command": "sh train.py {x}"})
    project.run_cli("validate", "hpo.yaml", "--dry-run")
    assert (project.path / "mlruns/meta").exists()


def test_null_override_removes_key_and_numbers_may_be_quoted(project):
    project.write_experiment(QUADRATIC_SOURCE, training={"max_trials": "6", "max_time": "1h30m"})
    training = load_manifest_file(project.path / "hpo.yaml", ["training.max_time=null"]).manifest.training
    assert training.max_trials == 6
    assert training.max_time is None


def test_watch_prints_summary_of_finished_run(project):
    result = project.run_experiment(QUADRATIC_SOURCE, training={"max_trials": 2})
    assert f"Winner: trial {result.best.trial}" in project.run_cli("watch", "run").stdout


def test_command_receives_json_braces_and_own_sitecustomize(project):
    source = """
        import builtins, json, sys
        assert sys.argv[2:] == ["{", "${HOME}"], sys.argv
        print("loss", json.loads(sys.argv[1])["x"] + builtins.offset)
    """
    project.write_file("site/sitecustomize.py", "import builtins; builtins.offset = 10")
    trial = {"command": ["python", "train.py", "{params_json}", "{{", "${HOME}"]}
    project.write_experiment(source, trial=trial, training={"max_trials": 2})
    python_path = os.pathsep.join([str(project.path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    project.run_cli("run", "hpo.yaml", "--run-dir", "run", env=os.environ | {"PYTHONPATH": python_path})
    trials = project.load_result().trials
    assert [trial.value for trial in trials] == [trial.params["x"] + 10 for trial in trials]


@pytest.mark.slow
def test_replay_gives_unknown_name_to_trial_as_constant(project):
    source = "def objective(params): return params.get('offset', params['x'])"
    project.run_experiment(source, training={"max_trials": 1})
    assert "1234" in project.run_cli("replay", "run", "--set", "offset=1234").stdout


def test_only_the_baseline_gets_baseline_seed(project):
    result = project.run_experiment(
        "import os\ndef objective(params): return int(os.environ['HPO_SEED'])",
        trial=SEARCH_MANIFEST["trial"] | {"baseline_seed": 42},
        search_space={"x": {"min": 0.0, "max": 1.0, "default": 0.5}},
        training={"max_trials": 2},
    )
    assert [trial.value == 42 for trial in result.trials] == [True, False]


def test_warm_start_results_use_no_budget_and_cannot_win(project):
    project.write_file("old.csv", "x,loss\n0.9,-5\n0.1,-4\n0.5,-3\n")
    result = project.run_experiment(QUADRATIC_SOURCE, engine="tpe", warm_start="old.csv", training={"max_trials": 2})
    assert len(result.trials) == 2
    assert result.best.value >= 0


def test_command_gets_its_interval_in_the_environment(project):
    source = """
        import os, pathlib
        assert int(os.environ["HPO_END_STEP"]) == int(os.environ["HPO_START_STEP"]) + int(os.environ["HPO_STEPS"])
        assert os.environ["HPO_LOAD_DIR"] == ""
        pathlib.Path(os.environ["HPO_SAVE_DIR"], "state").write_text("saved")
        print("loss:", os.environ["HPO_STEPS"])
    """
    training = {"pop_size": 2, "max_steps": 3, "evo_steps": 3}
    trial = {"command": "python train.py {args}"}
    assert project.run_experiment(source, PBT_MANIFEST, trial=trial, training=training).best.value == 3
