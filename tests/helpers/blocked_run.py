"""A live run in which chosen trials block after their first report, so that a test can control it from outside."""

from helpers.project import SEARCH_MANIFEST, wait_until

# A trial blocks while the file `blocked` lists its name.
_BLOCKING_SOURCE = """
import os, pathlib, time

def is_blocked():
    trial_name = os.path.basename(os.environ["HPO_TRIAL_DIR"])
    return trial_name in pathlib.Path("../blocked").read_text().split()

def objective(params):
    yield from ({"loss": loss} for loss in params.get("losses", [7.25]))
    if is_blocked():
        print(os.getpid(), file=open("../pids", "a"), flush=True)
    while is_blocked():
        time.sleep(0.02)
    yield {"loss": (params["x"] - 0.3) ** 2}
"""


def start_blocked_run(project, trial_names, **sections):
    """Return the runner once the first of the space-separated `trial_names` blocks with its report journaled."""
    project.write_file("blocked", trial_names)
    project.write_file("work/train.py", _BLOCKING_SOURCE)
    project.write_file("work/hpo.yaml", SEARCH_MANIFEST | sections)
    runner = project.start_cli("run", "work/hpo.yaml", "--run-dir", "run")
    project.wait_for_pids(1)

    def has_intermediate_value():
        trials = project.load_result().trials
        return any(trial.status == "unfinished" and trial.value is not None for trial in trials)

    wait_until(has_intermediate_value)
    return runner


def finish_blocked_run(project, runner=None):
    """Unblock every trial and return the final result. Without a live `runner`, continue the run."""
    project.write_file("blocked", "")
    if runner:
        output = runner.communicate(timeout=60)
        assert runner.returncode == 0, output
    else:
        project.run_cli("run", "run")
    return project.load_result()


def kill_runner(runner):
    runner.kill()
    runner.wait()
