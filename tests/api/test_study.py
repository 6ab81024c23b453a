"""`hpo_cli.Study`: ask and tell."""

import itertools
import json
import math
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hpo_cli
from helpers.project import QUADRATIC_SOURCE, SEARCH_MANIFEST, get_decisions
from hpo_cli.core.history import History
from hpo_cli.store.journal import JournalWriter

STUDY_MANIFEST = {key: value for key, value in SEARCH_MANIFEST.items() if key not in ("trial", "resources")}


@pytest.fixture(autouse=True)
def change_to_project(project, monkeypatch):
    monkeypatch.chdir(project.path)


def open_study(**sections):
    return hpo_cli.Study(STUDY_MANIFEST | sections, run_dir="run")


def complete_study(study):
    for trial in study:
        study.tell(trial.trial, (trial.params["x"] - 0.3) ** 2)
    return study.result


@pytest.mark.parametrize("engine", ["auto", "tpe", "sobol"])
def test_decisions_match_a_run_even_if_reopened_for_each_call(project, engine):
    sections = {"engine": engine, "training": {"max_trials": 9}}
    project.write_file("train.py", QUADRATIC_SOURCE)
    expected = get_decisions(hpo_cli.run(SEARCH_MANIFEST | sections | {"resources": {"backend": "inline"}}))
    assert get_decisions(complete_study(hpo_cli.Study(STUDY_MANIFEST | sections))) == expected
    while trial := open_study(**sections).ask():
        hpo_cli.Study("run").tell(trial, (trial.params["x"] - 0.3) ** 2)
    assert get_decisions(hpo_cli.load("run")) == expected


def test_last_result_finishes_the_run():
    study = open_study()
    trials = list(study)
    assert [trial.trial for trial in trials] == list(range(6))
    for trial in reversed(trials):
        assert study.result.status == "running"
        study.tell(trial, trial.params["x"])
    assert (study.result.status, study.result.reason) == ("finished", "all 6 trials have run")
    assert study.result == hpo_cli.load("run")


def test_pending_trials_survive_a_kill_and_a_changed_budget(project):
    project.write_file("hpo.yaml", STUDY_MANIFEST)
    source = "import hpo_cli, os; [hpo_cli.Study('hpo.yaml', 'run').ask() for _ in range(2)]; os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", source], timeout=120).returncode == -9
    study = hpo_cli.Study("run", overrides={"training.max_trials": 3})
    assert [trial.trial for trial in study.pending] == [0, 1]
    study.tell(1, 0.5)
    assert [trial.trial for trial in study] == [2]
    assert [trial.trial for trial in study.pending] == [0, 2]


def test_finished_study_is_extended_for_every_holder():
    study = open_study()
    complete_study(study)
    journal_text = Path("run/journal.jsonl").read_text()
    assert open_study().ask() is None
    assert Path("run/journal.jsonl").read_text() == journal_text
    open_study(training={"max_trials": 8})
    assert len(complete_study(study).trials) == 8
    assert study.result.status == "finished"


def test_concurrent_holders_get_distinct_trials():
    pickled_study = pickle.dumps(open_study(training={"max_trials": 40}))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(complete_study, [pickle.loads(pickled_study) for _ in range(2)] * 2))
    trials = hpo_cli.load("run").trials
    assert len({trial.params["x"] for trial in trials}) == 40
    assert [trial.value for trial in trials] == [(trial.params["x"] - 0.3) ** 2 for trial in trials]


def test_values_and_failures_are_recorded():
    study = open_study()
    for value in (np.float32(0.5), {"loss": 0.25, "accuracy": 0.75, "note": "text"}, None, math.nan):
        study.tell(np.int64(study.ask().trial), value)
    study.tell(study.ask(), None, error="out of memory")
    assert [(trial.status, trial.metrics, trial.error) for trial in study.result.trials] == [
        ("completed", {"loss": 0.5}, None),
        ("completed", {"loss": 0.25, "accuracy": 0.75}, None),
        ("failed", {}, "it was told no result"),
        ("failed", {"loss": None}, "reported loss = nan"),
        ("failed", {}, "out of memory"),
    ]


def test_objectives_expressions_and_outcome_constraints():
    objectives = [{"expr": "a + b", "goal": "minimize"}, {"metric": "b", "goal": "maximize"}]
    study = open_study(objective=objectives, constraints=["size <= 1"], training={"max_trials": 3})
    with pytest.raises(hpo_cli.UsageError, match="still pending: the trial reported no size"):
        study.tell(study.ask(), {"a": 0, "b": 0})
    study.tell(0, {"a": 1, "b": 1, "size": 0})
    study.tell(study.ask(), {"a": 1, "b": 2, "size": 0})
    study.tell(study.ask(), {"a": -9, "b": 9, "size": 2})
    assert [trial.values for trial in study.result.trials] == [[2, 1], [3, 2], [0, 9]]
    assert study.result.front == [0, 1]


@pytest.mark.parametrize(
    ("sections", "expected_reason"),
    [
        ({"objective": {"goal": "minimize", "target": 10}}, "the target of 10 was reached"),
        ({"engine": "grid", "search_space": {"x": {"values": [1, 2]}}}, "all 2 points of the space have been tried"),
    ],
)
def test_other_criteria_end_the_run(sections, expected_reason):
    assert complete_study(open_study(**sections)).reason == expected_reason


def test_time_limit_counts_from_creation(monkeypatch):
    study = open_study(training={"max_time": "1h"})
    trial = study.ask()
    monkeypatch.setattr("time.time", lambda now=time.time: now() + 3600)
    assert study.ask() is None
    study.tell(trial, 1.0)
    assert (study.result.status, study.result.best.trial) == ("finished", 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 1.0), "trial 0 has ended already"),
        ((2, 1.0), "trial 2 has not been asked for"),
        ((-1, 1.0), "trial -1 has not been asked for"),
        (("1", 1.0), "must be a trial's number"),
        ((1, "0.5"), "still pending"),
        ((1, {"los": 0.5, "accuracy": 1}), "still pending"),
    ],
)
def test_invalid_tell_records_nothing(arguments, message):
    study = open_study()
    study.tell(study.ask(), 0.5)
    study.ask()
    expected = study.result
    with pytest.raises(hpo_cli.UsageError, match=message):
        study.tell(*arguments)
    assert study.result == expected


@pytest.mark.parametrize(
    "sections",
    [
        {"trial": {"function": "a:b"}},
        {"confirm": {}},
        {"early_stopping": "auto"},
        {"engine": "pbt"},
        {"reproducible": True},
    ],
)
def test_keys_that_need_a_runner_are_rejected(project, sections):
    with pytest.raises(hpo_cli.UsageError, match=rf"manifest: {next(iter(sections))}: .*a Study"):
        open_study(**sections)
    assert not (project.path / "run").exists()


def test_runs_and_studies_are_not_interchangeable(project):
    study = open_study()
    assert "open it with hpo_cli.Study('run')" in project.run_cli("run", "run", exit_code=2).stderr
    shutil.rmtree("run")
    hpo_cli.run(SEARCH_MANIFEST | {"trial": {"function": len}, "resources": {"backend": "inline"}}, "run")
    with pytest.raises(hpo_cli.UsageError, match="launches its own trials"):
        open_study()
    with pytest.raises(hpo_cli.UsageError, match="was deleted or replaced"):
        study.ask()


@pytest.mark.slow
def test_report_and_watch(project):
    study = open_study()
    study.tell(study.ask(), 5.0)
    pending_trial = study.ask()
    assert "is still running" in project.run_cli("report", "run").stdout
    watcher = project.start_cli("watch", "run")
    assert "Watching" in watcher.stderr.readline()
    study.tell(pending_trial, 6.0)
    best = complete_study(study).best
    assert f"Winner: trial {best.trial}" in watcher.communicate(timeout=60)[0]
    assert json.loads(project.run_cli("best", "run", "--format", "json").stdout) == best.params
    assert "has no command" in project.run_cli("best", "run", "--format", "command", exit_code=2).stderr


def test_add_and_stop_commands(project):
    study = open_study()
    assert "Trial 0 is next" in project.run_cli("add", "run", "x=0.125").stdout
    assert study.ask().params == {"x": 0.125}
    assert "Continue with: hpo_cli.Study('run')" in project.run_cli("stop", "run").stdout
    hpo_cli.Study("run").tell(0, 1.0)
    assert study.ask() is None
    assert complete_study(hpo_cli.Study("run")).status == "finished"


def test_lease_is_released_before_the_lock(monkeypatch):
    lease_existence = []
    close_journal = JournalWriter.close

    def record_close(journal):
        lease_existence.append(Path("run/hpo-run.lease").exists())
        close_journal(journal)

    monkeypatch.setattr(JournalWriter, "close", record_close)
    open_study().ask()
    assert set(lease_existence) == {False}


@pytest.mark.parametrize("batch_size", [1, 100])
def test_fidelity_ends_with_a_full_size_winner(batch_size):
    epochs = {"type": "int", "min": 1, "max": 9, "fidelity": True}
    study = open_study(engine="tpe", search_space=STUDY_MANIFEST["search_space"] | {"epochs": epochs})
    while trials := list(itertools.islice(study, batch_size)):
        for trial in trials:
            study.tell(trial, (trial.params["x"] - 0.3) ** 2 + 1 / trial.params["epochs"])
    assert (study.result.status, study.result.best.params["epochs"]) == ("finished", 9)
    assert len(study.result.trials) > 6


def test_interrupted_call_loses_nothing(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    study = open_study()
    trial = study.ask()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(History, "_store_result", interrupt)
        study.tell(trial, 0.5)
    assert study.pending == []
    assert complete_study(study).trials[0].value == 0.5
