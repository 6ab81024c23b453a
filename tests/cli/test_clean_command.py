"""`hpo clean` deletes what losing trials saved, and nothing else."""

import json
import os
import pty
import shutil
from contextlib import closing

import pytest

from helpers.blocked_run import finish_blocked_run, kill_runner, start_blocked_run
from helpers.project import PBT_MANIFEST, TRAINER_SOURCE, Project, get_decisions
from helpers.saved_runs import copy_saved_runs
from helpers.simulation import LOSS_AND_SIZE_OBJECTIVES
from hpo_cli.store.run_dir import RunDirectory
from hpo_cli.store.trial_files import delete_trial_files, scan_trial_directories

SAVING_SOURCE = """
import os, pathlib

def objective(params):
    directory = pathlib.Path(os.environ["HPO_TRIAL_DIR"])
    (directory / "models").mkdir()
    (directory / "models/model.bin").write_bytes(bytes(10_000))
    (directory / "train.log").write_text("a log")
    print("trained")
    return {"loss": (params["x"] - 0.3) ** 2, "size": params["x"]}
"""


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("finished"))
    project.run_experiment(SAVING_SOURCE)
    return project


@pytest.fixture
def ranking(project, finished_project):
    """Copy a finished search of six trials into `project`, and provide their numbers, best first."""
    shutil.copytree(finished_project.path, project.path, dirs_exist_ok=True)
    return [trial.trial for trial in sorted(project.load_result().trials, key=lambda trial: trial.value)]


def get_numbers_with_model(project):
    return {int(path.parents[1].name) for path in project.path.glob("run/trials/*/models/model.bin")}


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if not path.is_dir()}


@pytest.mark.slow
def test_only_losing_trials_files_are_deleted(project, ranking):
    for name in ("overwritten/model.bin", "replays/replay-1/model.bin", "notes.txt", "trials/99/model.bin"):
        project.write_file(f"run/{name}", "the user's")
    files = list_files(project.path)
    report = project.run_cli("report", "run", "--json").stdout
    output = project.run_cli("clean", "run", "--yes").stdout
    assert files - list_files(project.path) == {f"run/trials/{number}/models/model.bin" for number in ranking[3:]}
    assert list_files(project.path) <= files
    assert "in 3 files, of 3 trials" in output
    assert project.run_cli("report", "run", "--json").stdout == report
    assert "nothing to delete" in project.run_cli("clean", "run").stdout


def test_winner_stays_with_keep_zero(project, ranking):
    project.run_cli("clean", "run", "--keep", "0", "--yes")
    assert get_numbers_with_model(project) == {ranking[0]}


def test_nothing_is_deleted_without_terminal_or_yes(project, ranking):
    process = project.run_cli("clean", "run", exit_code=2)
    assert "models/" in process.stdout
    assert "add --yes" in process.stderr
    assert get_numbers_with_model(project) == set(ranking)


@pytest.mark.parametrize(("answer", "exit_code", "kept_count"), [(b"y\n", 0, 3), (b"\n", 2, 6)])
def test_terminal_is_asked(project, ranking, answer, exit_code, kept_count):
    controller, terminal = pty.openpty()
    with open(controller, "wb", buffering=0) as keyboard, open(terminal, "rb") as stdin:
        keyboard.write(answer)
        project.run_cli("clean", "run", exit_code=exit_code, stdin=stdin)
    assert get_numbers_with_model(project) == set(ranking[:kept_count])


def test_links_out_of_run_are_not_followed(project, ranking):
    trials_path = project.path / "run/trials"
    project.write_file("data/table.csv", "the user's")
    (trials_path / f"{ranking[5]}/data").symlink_to(project.path / "data")
    (trials_path / f"{ranking[5]}/checkpoint").symlink_to(project.path / "data")
    (trials_path / f"{ranking[5]}/table.csv").symlink_to(project.path / "data/table.csv")
    (trials_path / str(ranking[4])).rename(project.path / "data/moved")
    (trials_path / str(ranking[4])).symlink_to(project.path / "data/moved")
    project.write_file(f"data/confirm/{ranking[5]}-0/model.bin", "the user's")
    (project.path / "run/earlier").symlink_to(project.path / "data")
    files = list_files(project.path / "data")

    process = project.run_cli("clean", "run", "--yes")
    assert list_files(project.path / "data") == files
    assert sorted(os.listdir(trials_path / str(ranking[5]))) == ["output.log", "train.log"]
    assert f"run/trials/{ranking[4]} is a link" in process.stderr


def test_directory_that_became_link_after_scan_is_not_followed(project, ranking):
    run_path = project.path / "run"
    selection = scan_trial_directories(run_path)[0][0]
    (run_path / "trials/0/models").rename(project.path / "moved")
    (run_path / "trials/0/models").symlink_to(project.path / "moved")
    assert len(delete_trial_files(run_path, selection)) == 1
    assert (project.path / "moved/model.bin").exists()


def test_target_of_winners_link_stays(project, ranking):
    trials_path = project.path / "run/trials"
    (trials_path / f"{ranking[0]}/base").symlink_to(f"../{ranking[5]}/base")
    (trials_path / f"{ranking[5]}/base").symlink_to(trials_path / f"{ranking[4]}/models")
    project.run_cli("clean", "run", "--keep", "1", "--yes")
    assert get_numbers_with_model(project) == {ranking[0], ranking[4], ranking[5]}


@pytest.mark.slow
def test_confirmed_and_previous_winners_stay(project, ranking):
    project.run_cli("run", "run", "--set", "training.max_trials=40", "--set", "confirm={top: 2, repeats: 1}")
    best = project.load_result().best
    assert best.trial != ranking[0], "the extension must find a new winner"
    project.run_cli("clean", "run", "--keep", "1", "--yes")
    assert get_numbers_with_model(project) == {best.trial, ranking[0]}
    assert [path.parents[1].name for path in project.path.glob("run/confirm/*/models/*")] == [f"{best.trial}-0"]


def test_pareto_front_stays(project):
    result = project.run_experiment(SAVING_SOURCE, objective=LOSS_AND_SIZE_OBJECTIVES, training={"max_trials": 12})
    assert 1 < len(result.front) < 12
    project.run_cli("clean", "run", "--keep", "0", "--yes")
    assert get_numbers_with_model(project) == set(result.front)


def test_parameter_and_metric_files_stay(project):
    source = """
        import json, sys
        x = json.load(open(sys.argv[1]))["x"]
        for name in ("metrics.csv", "predictions.csv"):
            print(f"loss\\n{x}", file=open(f"{sys.argv[2]}/{name}", "w"))
    """
    trial = {"command": "python -S train.py {params_file} {trial_dir}", "metrics_from": "{trial_dir}/metrics.csv"}
    result = project.run_experiment(source, trial=trial, training={"max_trials": 2})
    project.run_cli("clean", "run", "--keep", "0", "--yes")
    losing_directory = result.trials[1 - result.best.trial].dir
    assert sorted(os.listdir(losing_directory)) == ["metrics.csv", "output.log", "params.json"]


@pytest.mark.extended
def test_live_run_is_rejected_and_interrupted_trial_stays(project):
    runner = start_blocked_run(project, "4")
    for number in range(5):
        project.write_file(f"run/trials/{number}/models/model.bin", "weights")
    assert "is running" in project.run_cli("clean", "run", "--yes", exit_code=2).stderr
    assert get_numbers_with_model(project) == set(range(5))

    kill_runner(runner)
    project.run_cli("clean", "run", "--keep", "0", "--yes")
    assert get_numbers_with_model(project) == {project.load_result().best.trial, 4}
    assert finish_blocked_run(project).status == "finished"


@pytest.mark.slow
def test_locked_run_is_rejected(project, ranking):
    with closing(RunDirectory(project.path / "run").acquire_journal()):
        assert "already running" in project.run_cli("clean", "run", "--yes", exit_code=2).stderr
    assert get_numbers_with_model(project) == set(ranking)


@pytest.mark.slow
def test_cleaned_population_continues_without_retraining(project):
    project.run_experiment(TRAINER_SOURCE, PBT_MANIFEST)
    shutil.copytree(project.path / "run", project.path / "reference")
    project.write_file("run/trials/0/samples.bin", "samples")
    project.run_cli("clean", "run", "--keep", "0", "--yes")
    assert not (project.path / "run/trials/0/samples.bin").exists()
    for name in ("run", "reference"):
        project.run_cli("run", name, "--set", "training.max_steps=24")
    assert get_decisions(project.load_result()) == get_decisions(project.load_result("reference"))
    assert not (project.path / "run/restore").exists()


def test_checkpoint_is_deleted_whole(project, ranking):
    project.write_file(f"run/trials/{ranking[5]}/checkpoint/state/steps.log", "part of the checkpoint")
    project.run_cli("clean", "run", "--yes")
    assert sorted(os.listdir(project.path / f"run/trials/{ranking[5]}")) == ["output.log", "train.log"]


@pytest.mark.parametrize("format_name", ["format-1", "format-2"])
@pytest.mark.parametrize("run_name", ["pbt-killed", "pbt-asynchronous-killed"])
def test_cleaned_saved_run_continues_without_retraining(project, format_name, run_name):
    copy_saved_runs(project, format_name)
    project.run_cli("clean", run_name, "--keep", "0", "--yes")
    report = json.loads(project.run_cli("run", run_name, "--yes", "--json").stdout)
    assert report["status"] == "finished"
    assert not (project.path / run_name / "restore").exists()
