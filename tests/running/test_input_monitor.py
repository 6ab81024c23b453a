"""Edits to the files that trials read."""

import json
from pathlib import Path

import pytest

from helpers.commands import PARSE_ARGUMENTS_SOURCE, TRIAL_DIR_COMMAND_TRIAL
from helpers.project import PBT_MANIFEST, QUADRATIC_SOURCE, SEARCH_MANIFEST, TRAINER_SOURCE, get_decisions, replace_text


@pytest.mark.parametrize(
    ("trial_section", "source"),
    [
        (TRIAL_DIR_COMMAND_TRIAL, PARSE_ARGUMENTS_SOURCE + "from settings import OFFSET\nprint('loss:', OFFSET + x)"),
        (SEARCH_MANIFEST["trial"], "from settings import OFFSET\ndef objective(params): return OFFSET + params['x']"),
    ],
    ids=["command", "function"],
)
@pytest.mark.extended
def test_edit_between_launches_reruns_top_trials(project, trial_section, source):
    project.write_file("settings.py", "OFFSET = 0")
    original = project.run_experiment(source, trial=trial_section)
    project.write_file("notes.py", "unrelated = True")
    project.run_cli("run", "run")
    assert not any(trial.outdated for trial in project.load_result().trials)

    project.write_file("settings.py", "OFFSET = 100")
    assert "settings.py has changed" in project.run_cli("run", "run").stdout
    edited = project.load_result()
    assert edited.best.trial == original.best.trial
    assert edited.best.value == 100 + original.best.value
    ranked_trials = sorted(edited.trials, key=lambda trial: trial.params["x"])
    assert [trial.outdated for trial in ranked_trials] == [False] * 3 + [True] * 3
    assert (project.path / f"run/earlier/{original.best.trial}-1/output.log").exists()


@pytest.mark.parametrize(("file_name", "new_text"), [("settings.py", "OFFSET = 100"), ("settings.json", "100")])
@pytest.mark.extended
def test_edit_during_run_reaches_persistent_worker(project, file_name, new_text):
    source = """
        import json, os, time
        from settings import OFFSET
        OFFSET += json.load(open("settings.json"))
        def objective(params):
            while os.environ["HPO_TRIAL_DIR"].endswith("/3") and not os.path.exists(".gate"): time.sleep(0.01)
            return OFFSET + params["x"]
    """
    project.write_file("settings.py", "OFFSET = 0")
    project.write_file("settings.json", "0")
    project.write_experiment(source)
    runner = project.start_cli()
    project.wait_for_results(3)
    project.write_file(file_name, new_text)
    project.write_file(".gate", "")
    assert runner.wait(60) == 0
    result = project.load_result()
    assert result.best.value == 100 + min(trial.params["x"] for trial in result.trials)


@pytest.mark.extended
def test_edit_under_pbt_retrains_winner(project):
    original = project.run_experiment(TRAINER_SOURCE, PBT_MANIFEST)
    edited = project.run_experiment(replace_text(TRAINER_SOURCE, '"loss": self', '"loss": 5 + self'), PBT_MANIFEST)
    assert edited.best.value == 5 + original.best.value
    assert get_decisions(edited)[:16] == get_decisions(original)[:16]
    state = json.loads(Path(edited.best.checkpoint, "state.json").read_text())
    assert state["w"] ** 2 == original.best.value


@pytest.mark.extended
def test_breaking_edit_aborts_without_spending_budget(project):
    original = project.run_experiment(QUADRATIC_SOURCE)
    failed = project.run_experiment("def objective(params): 1 / 0", exit_code=1, training={"max_trials": 99})
    assert len(failed.trials) == 6
    assert "succeeded before now fail" in project.last_process.stderr
    assert get_decisions(project.run_experiment(QUADRATIC_SOURCE)) == get_decisions(original)
