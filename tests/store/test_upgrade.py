"""Run directories that released versions wrote open completely and continue.

For each run in tests/saved_runs, `NAME.expected.json` is the report that its version gave. For an unfinished run,
`NAME.continued.json`, where present, is what that version decided when it continued the run. Never regenerate them.
A model-based sampler may suggest other configurations than that version did. All other decisions must be the same.
"""

import json
import os
import shutil
import zlib

import pytest
import yaml

from helpers.project import REPOSITORY_ROOT, replace_text
from hpo_cli.core.trial import TrialState
from hpo_cli.store.follower import HistoryFollower
from hpo_cli.store.run_dir import RunDirectory

SAVED_RUNS_DIRECTORY = REPOSITORY_ROOT / "tests/saved_runs"
# The key that signed the saved runs. Format 1 has no signature.
SIGNING_KEY = bytes(32)


def parametrize_saved_runs(suffix):
    """Parametrize `saved_run` with the directory of each run that has a file `NAME<suffix>`."""
    runs = [
        path.with_name(path.name.removesuffix(suffix)) for path in sorted(SAVED_RUNS_DIRECTORY.glob(f"*/*{suffix}"))
    ]
    return pytest.mark.parametrize("saved_run", runs, ids=lambda path: f"{path.parent.name}/{path.name}")


def copy_saved_run(project, saved_run):
    shutil.copytree(saved_run.parent, project.path, dirs_exist_ok=True)
    # With a recent journal, the runner on the other host would be presumed alive.
    os.utime(project.path / saved_run.name / "journal.jsonl", (0, 0))


def read_report(project, run_name):
    """Return the run's JSON report, with paths relative to the project."""
    output = project.run_cli("report", run_name, "--json").stdout
    return json.loads(replace_text(output, str(project.path), "."))


def assert_contains(actual, expected, tolerance=0, path="report"):
    """Assert that two JSON values are equal, except for keys that only `actual` has.

    Floats may differ by the absolute `tolerance`. `path` locates a mismatch in the failure message.
    """
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, path
            assert_contains(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=tolerance), path
    else:
        assert actual == expected, path


@parametrize_saved_runs(".expected.json")
def test_saved_run_reports_unchanged(project, saved_run):
    copy_saved_run(project, saved_run)
    expected = json.loads(saved_run.with_suffix(".expected.json").read_text())
    assert_contains(read_report(project, saved_run.name), expected)


@parametrize_saved_runs(".expected.json")
@pytest.mark.extended
def test_saved_run_extends_its_budget(project, saved_run):
    copy_saved_run(project, saved_run)
    original = json.loads(saved_run.with_suffix(".expected.json").read_text())
    is_pbt = original["engine"] == "pbt"
    override = "training.max_steps=8" if is_pbt else "training.max_trials=14"
    project.run_cli("run", saved_run.name, "--yes", "--set", override)

    extended = project.load_result(saved_run.name)
    assert extended.status == "finished"
    assert len(extended.trials) > len(original["trials"])
    for original_trial, trial in zip(original["trials"], extended.trials, strict=False):
        assert trial.params == original_trial["params"]
        assert trial.status != "unfinished"
        # Unfinished trials run again, and so do the trials that made a run fail.
        if original_trial["status"] != "unfinished" and original["status"] != "failed":
            assert trial.status == original_trial["status"]
            assert trial.value == original_trial["value"]
    if is_pbt:
        assert extended.best.test
    elif "confirm" in yaml.safe_load(saved_run.with_suffix(".yaml").read_text()):
        assert None not in extended.best.confirm.values


def omit_new_suggestions(report, saved_trial_count, has_repeats):
    """Return `report` without what depends on the configurations of the trials after `saved_trial_count`."""
    saved_trials, new_trials = report["trials"][:saved_trial_count], report["trials"][saved_trial_count:]
    if not new_trials:
        return report
    # A trial shows the seed of its last repeat, and racing decides which one that is.
    keys = ("trial", "origin") if has_repeats else ("trial", "origin", "seed")
    new_trials = [{key: trial[key] for key in keys} for trial in new_trials]
    return {"status": report["status"], "trials": saved_trials + new_trials}


@parametrize_saved_runs(".continued.json")
def test_saved_run_continues_with_recorded_decisions(project, saved_run, tmp_path_factory, monkeypatch):
    state_directory = tmp_path_factory.mktemp("state")
    (state_directory / "hpo").mkdir()
    (state_directory / "hpo/key").write_bytes(SIGNING_KEY)
    monkeypatch.setenv("XDG_STATE_HOME", str(state_directory))
    copy_saved_run(project, saved_run)
    project.run_cli("run", saved_run.name)  # Without --yes, so the recorded signature must still verify.
    expected = json.loads(saved_run.with_suffix(".continued.json").read_text())
    original = json.loads(saved_run.with_suffix(".expected.json").read_text())
    if original["engine"] in ("gp_bo", "tpe"):
        has_repeats = "repeats" in yaml.safe_load(saved_run.with_suffix(".yaml").read_text())["trial"]
        expected = omit_new_suggestions(expected, len(original["trials"]), has_repeats)
    report = read_report(project, saved_run.name)
    assert_contains(report, expected, tolerance=1e-6)
    assert "unfinished" not in {trial["status"] for trial in report["trials"]}


def edit_saved_run(project, name, old, new):
    """Copy the saved run `name`, replace `old` by `new` in its journal, and return the run."""
    saved_run = SAVED_RUNS_DIRECTORY / name
    copy_saved_run(project, saved_run)
    directory = RunDirectory(project.path / saved_run.name)
    lines = replace_text(directory.journal_path.read_bytes(), old, new).splitlines()
    bodies = [line.rpartition(b',"crc"')[0] for line in lines]
    directory.journal_path.write_bytes(b"".join(body + b',"crc":"%08x"}\n' % zlib.crc32(body) for body in bodies))
    return directory.read_run()


def test_format_1_errors_are_masked(project):
    secret = "AssertionError"  # The recorded errors contain it.
    run = edit_saved_run(
        project, "format-1/search", b'"trial":{', b'"trial":{"args":{"api_key":"%s"},' % secret.encode()
    )
    texts = [trial.error + trial.detail for trial in run.history.trials if trial.error]
    assert texts
    assert not any(secret in text for text in texts)


def test_format_1_curves_are_not_smoothed_twice(project):
    original = RunDirectory(SAVED_RUNS_DIRECTORY / "format-1/search").read_run()
    run = edit_saved_run(project, "format-1/search", b'"window":1', b'"window":3')
    assert [trial.curve for trial in run.history.trials] == [trial.curve for trial in original.history.trials]


def test_format_1_trials_are_rerun_after_source_edit(project):
    copy_saved_run(project, SAVED_RUNS_DIRECTORY / "format-1/search")
    source_path = project.path / "train.py"
    source_path.write_text(source_path.read_text() + "\nEDITED = True\n")
    project.run_cli("run", "search", "--yes")
    assert RunDirectory(project.path / "search").read_run().history.incumbent.replaced_trial.is_outdated


def test_follower_does_not_reapply_upgraded_events():
    run = RunDirectory(SAVED_RUNS_DIRECTORY / "format-1/search").read_run()
    assert list(HistoryFollower(run).read_new_events()) == []


@pytest.mark.parametrize(
    ("name", "expected_state"),
    [
        ("format-1/search", TrialState.PRUNED),
        ("format-2/search", TrialState.PRUNED),
        ("format-2/search-steered", TrialState.CANCELLED),
    ],
)
def test_stopped_trials_get_their_state(name, expected_state):
    trials = RunDirectory(SAVED_RUNS_DIRECTORY / name).read_run().history.trials
    assert {trial.state for trial in trials if trial.status == "stopped"} == {expected_state}


@pytest.mark.parametrize("name", ["format-1/pbt", "format-2/pbt", "format-2/pbt-restored"])
def test_parent_numbers_become_ids_of_search_trials(name):
    history = RunDirectory(SAVED_RUNS_DIRECTORY / name).read_run().history
    children = [trial for trial in history.trials if trial.generation]
    assert children
    for child in children:
        parent = history.trials_by_id[child.parent_id]
        assert parent.role == "search"
        assert parent.end_step == child.start_step
