"""`trial.resumable`: an interrupted trial keeps its directory, and its learning curve continues."""

import pytest

from helpers.commands import tune_command
from helpers.project import wait_until

RESUMING_SOURCE = """
import os, pathlib, time
checkpoint = pathlib.Path(os.environ["HPO_TRIAL_DIR"], "epoch")
start_epoch = int(checkpoint.read_text()) if checkpoint.exists() else 0
print("starting after", start_epoch)
for epoch in range(start_epoch + 1, 5):
    if epoch <= SAVED_EPOCH:
        checkpoint.write_text(str(epoch))
    print(f"epoch {epoch} loss={[1, 4, 3, 2][epoch - 1]}")
    if epoch == INTERRUPTED_EPOCH and not os.path.exists("run/continue"):
        time.sleep(600)
"""


def run_with_interruption(project, saved_epoch, interrupted_epoch, is_resumable=True, appended_source=""):
    """Terminate a run at `interrupted_epoch`, continue it, and return its result and its trial's log."""
    source = f"SAVED_EPOCH, INTERRUPTED_EPOCH = {saved_epoch}, {interrupted_epoch}{RESUMING_SOURCE}"
    project.write_experiment(
        source,
        trial={"command": "python train.py {args}", "resumable": is_resumable},
        objective={"metric": "loss", "goal": "minimize", "aggregate": "best"},
        training={"max_trials": 1},
    )
    runner = project.start_cli()
    wait_until(lambda: (project.path / "run/trials/0/output.log").exists())
    wait_until(lambda: [trial.steps for trial in project.load_result().trials] == [interrupted_epoch])
    runner.terminate()
    runner.communicate()
    project.write_file("run/continue", "")
    project.write_file("train.py", source + appended_source)
    project.run_cli("run", "run")
    return project.load_result(), (project.path / "run/trials/0/output.log").read_text()


@pytest.mark.parametrize(("saved_epoch", "interrupted_epoch"), [(2, 3), (4, 4)])
@pytest.mark.slow
def test_interrupted_trial_continues_its_curve(project, saved_epoch, interrupted_epoch):
    result, log = run_with_interruption(project, saved_epoch, interrupted_epoch)
    assert f"starting after {saved_epoch}" in log
    assert [(report.step, report.metrics["loss"]) for report in result.curves[0]] == [(1, 1), (2, 4), (3, 3), (4, 2)]
    assert result.best.value == 1


@pytest.mark.parametrize("options", [{"is_resumable": False}, {"appended_source": "print('edited')"}])
@pytest.mark.slow
def test_trial_starts_empty_by_default_and_after_an_edit(project, options):
    _, log = run_with_interruption(project, 2, 2, **options)
    assert "starting after 2" not in log


def test_retry_after_a_failure_starts_empty(project):
    source = """
    import os
    os.mkdir(os.environ["HPO_TRIAL_DIR"] + "/output")
    if not os.path.exists("run/failed"):
        os.mkdir("run/failed")
        raise SystemExit(1)
    print("loss=1")
    """
    options = {"trial": {"resumable": True, "retries": 1}, "training": {"max_trials": 1}}
    assert tune_command(project, source, "python train.py {args}", **options).best.value == 1
