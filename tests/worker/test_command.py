"""Running a command as a trial: its arguments, termination, failures and checkpoints."""

import shlex
from pathlib import Path

import pytest

from helpers.commands import (
    COMMAND_TRIAL,
    PARSE_ARGUMENTS_SOURCE,
    TRIAL_DIR_COMMAND_TRIAL,
    assert_values_equal_param,
    tune_command,
)
from helpers.inspection import get_statuses, get_values
from helpers.project import PBT_MANIFEST, UNIT_RANGE, is_process_alive


def test_pruning_terminates_process_tree(project):
    source = """
        import os, subprocess, sys, time
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(os.getpid(), child.pid, sep="\\n", file=open("pids", "a"))
        is_first_trial = os.environ["HPO_TRIAL_DIR"].endswith("/0")
        for step in range(4):
            print(f"loss={0 if is_first_trial else 1}")
            time.sleep(0 if is_first_trial or step < 1 else 600)
    """
    result = tune_command(project, source, "python train.py {args}", early_stopping={"min_steps": 2})
    assert get_statuses(result) == ["completed", "stopped", "stopped"]
    assert [trial.steps for trial in result.trials] == [4, 2, 2]
    assert not any(map(is_process_alive, project.wait_for_pids(6)))


def test_max_steps_allows_saving_but_not_training(project):
    source = """
        import os, sys, time
        for epoch in range(1, int(sys.argv[1]) + 1):
            print(f"loss={epoch}")
        time.sleep(0.2 if epoch == 3 else 600)
        open(os.environ["HPO_TRIAL_DIR"] + "/model", "w")
    """
    sections = {"search_space": {"epochs": {"values": [3, 9]}}, "training": {"max_trials": 2, "max_steps": 3}}
    result = tune_command(project, source, "python train.py {epochs}", **sections)
    assert set(get_statuses(result)) == {"completed"}
    assert set(get_values(result)) == {3}
    has_model = {trial.params["epochs"]: Path(trial.dir, "model").exists() for trial in result.trials}
    assert has_model == {3: True, 9: False}


@pytest.mark.parametrize("last_line", ["Final loss=5", "epoch 6 loss=6"])
def test_max_steps_waits_for_open_file(project, last_line):
    source = f"""{PARSE_ARGUMENTS_SOURCE}
for epoch in range(1, 6):
    print(f"[rank 0] epoch {{epoch}} loss={{epoch}}\\n[rank 1] epoch {{epoch}} loss=9")
with open(trial_directory + "/model.bin", "wb", buffering=0) as file:
    print({last_line!r})
    for _ in range(10):
        file.write(bytes(1000))
        time.sleep(0.03)
"""
    result = project.run_experiment(source, trial=TRIAL_DIR_COMMAND_TRIAL, training={"max_trials": 2, "max_steps": 5})
    for trial in result.trials:
        assert trial.value == 5
        assert trial.steps == 5
        assert Path(trial.dir, "model.bin").stat().st_size == 10_000


def test_failure_modes_have_distinct_errors(project):
    source = """
        import sys
        outputs = {"missing": "train_loss=1", "malformed": "loss=N/A", "nan": "loss=1\\nloss=nan"}
        print(outputs.get(sys.argv[1], "loss=5"))
        sys.exit(sys.argv[1] == "exit")
    """
    space = {"mode": {"values": ["missing", "malformed", "nan", "exit", "valid"]}}
    result = tune_command(project, source, "python train.py {mode}", search_space=space, training={"max_trials": 5})
    errors = {trial.params["mode"]: trial.error for trial in result.trials}
    assert "never printed loss" in errors["missing"]
    assert "objective.metric=train_loss" in errors["missing"]
    assert errors["malformed"].startswith("loss is not a number in `loss=N/A`")
    assert errors["nan"] == "reported loss = nan"
    assert errors["exit"].startswith("exited with code 1")
    assert result.best.params == {"mode": "valid"}


def test_json_report_discards_earlier_text_reports(project):
    source = """print('loss: 0'); print('{"loss": 2}'); print('{"loss": 3}'); print('loss: 1')"""
    trial = tune_command(project, source, "python train.py {args}", objective={"aggregate": "best"}).trials[0]
    assert trial.value == 2
    assert trial.steps == 2


def test_constant_output_triggers_warnings(project):
    tune_command(project, "print('loss=0.5')", "python train.py {args}", confirm={"top": 2, "repeats": 2})
    assert "All trials scored exactly the same" in project.last_process.stdout
    assert "All repeats of each finalist scored exactly the same" in project.last_process.stdout


@pytest.mark.parametrize(
    "script",
    [
        "echo loss=9 >&2; echo loss=1",
        "echo loss=9; echo loss=1 >&2",
        r"printf '\rloss=9' >&2; echo loss=1",
        r"echo loss=9; sleep 0.05; printf loss=1 >&2",
    ],
)
def test_reports_keep_order_across_streams(project, script):
    project.write_file("train.sh", script)
    result = tune_command(project, "", "sh train.sh {x}", training={"max_trials": 20})
    assert set(get_values(result)) == {1}


@pytest.mark.slow
def test_ambiguous_metric_aborts_with_working_fix(project):
    source = PARSE_ARGUMENTS_SOURCE + "print(f'train loss: {1 - x}  val loss: {x}')"
    result = project.run_experiment(source, trial=TRIAL_DIR_COMMAND_TRIAL, exit_code=1)
    assert len(result.trials) == 1

    suggested_fix = next(line for line in project.last_process.stderr.splitlines() if "metric=val" in line)
    project.run_cli("run", "run", *shlex.split(suggested_fix))
    assert_values_equal_param(project.load_result(), "x")

    error = project.run_cli("run", "run", "--set", "objective.metric=train loss", exit_code=2).stderr
    assert "cannot change" in error


def test_missing_last_value_fails_trial(project):
    source = PARSE_ARGUMENTS_SOURCE + "print('epoch 1 loss=0')\nprint('epoch 2 loss=' + ('None' if x > 0.5 else '1'))"
    for trial in project.run_experiment(source, trial=TRIAL_DIR_COMMAND_TRIAL).trials:
        assert (trial.status == "failed") == (trial.params["x"] > 0.5)


@pytest.mark.slow
def test_unparsable_value_aborts_with_working_fix(project):
    source = PARSE_ARGUMENTS_SOURCE + "print('loss=999')\nprint(f'loss={1000 + int(x * 999):,}')"
    project.run_experiment(source, trial=TRIAL_DIR_COMMAND_TRIAL, exit_code=1)
    suggested_fix = project.last_process.stderr.split("continue with ")[1].splitlines()[0].rstrip(".")
    project.run_cli("run", "run", *shlex.split(suggested_fix))
    for trial in project.load_result().trials:
        assert trial.value == 1000 + int(trial.params["x"] * 999)


ARGPARSE_SOURCE = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--amp", type=bool)
parser.add_argument("--x", type=float, default=0)
args = parser.parse_known_args()[0]
print(f"loss={args.x + bool(args.amp)}")
"""


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"amp": {"values": [False, True]}}, "--amp with argparse's type=bool"),
        ({"rate": UNIT_RANGE}, "the script ignores --rate"),
    ],
    ids=["misparsed", "ignored"],
)
def test_argparse_mismatch_aborts_run(project, space, message):
    project.run_experiment(ARGPARSE_SOURCE, trial=COMMAND_TRIAL, search_space=space, exit_code=1)
    assert message in project.last_process.stderr


def test_argparse_receives_negative_and_empty_values(project):
    space = {"amp": {"values": [True, ""]}, "x": {"values": [-1e-5]}}
    trial = {"command": "python train.py --amp={amp} --x {x}"}
    result = project.run_experiment(ARGPARSE_SOURCE, trial=trial, search_space=space)
    assert sorted(get_values(result)) == [-1e-5, 1 - 1e-5]


def test_pbt_rejects_empty_save_dir(project):
    tune_command(project, "print('loss=1')", "python train.py {args}", base=PBT_MANIFEST, exit_code=1)
    assert "saved nothing in {save_dir}" in project.last_process.stderr


# Loads from and saves to one directory. It stops saving at step SAVE_LIMIT, which each test defines.
IN_PLACE_CHECKPOINT_SOURCE = """
import argparse, json
parser = argparse.ArgumentParser()
for name in ("--lr", "--out", "--until", "--init"): parser.add_argument(name)
args = parser.parse_args()
rates = json.load(open(args.out + "/rates")) if args.init == "resume" else []
rates += [float(args.lr)] * (int(args.until) - len(rates))
if len(rates) < SAVE_LIMIT: json.dump(rates, open(args.out + "/rates", "w"))
print("loss:", -sum(rates))
"""
IN_PLACE_CHECKPOINT_TRIAL = {
    "command": "python train.py {args} --out={checkpoint_dir} --until={end_step}",
    "first_args": "--init=scratch",
    "resume_args": ["--init", "resume"],
}


@pytest.mark.slow
def test_checkpoint_dir_starts_as_parent_copy(project):
    source = "SAVE_LIMIT = 99" + IN_PLACE_CHECKPOINT_SOURCE
    best = project.run_experiment(source, PBT_MANIFEST, trial=IN_PLACE_CHECKPOINT_TRIAL).best
    expected_rates = [entry["params"]["lr"] for entry in best.schedule for _ in range(4)]
    assert Path(best.checkpoint, "rates").read_text() == str(expected_rates)
    assert best.value == -sum(expected_rates)


@pytest.mark.slow
def test_pbt_rejects_unchanged_checkpoint_dir(project):
    source = "SAVE_LIMIT = 10" + IN_PLACE_CHECKPOINT_SOURCE
    project.run_experiment(source, PBT_MANIFEST, trial=IN_PLACE_CHECKPOINT_TRIAL, exit_code=1)
    assert "saved nothing in {checkpoint_dir}" in project.last_process.stderr
