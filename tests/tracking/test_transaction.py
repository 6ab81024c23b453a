"""Each result is the trial's own, and harmless sharing costs nothing."""

import pytest

from helpers.commands import assert_values_equal_param
from helpers.project import SEARCH_MANIFEST, wait_until
from helpers.tracking import (
    SHELL_TRIAL,
    count_events,
    run_script,
    under_all_variants,
    under_both_mechanisms,
    write_script,
)

SAVE_AND_LOAD_BODY = """
Path("best.pt").write_text(str(x)); time.sleep(0.1)
print("loss:", Path("best.pt").read_text())
"""
# Each trial would report another's x if it saw that one's files.
LEAKING_BODIES = {
    "atomic save": """
Path("../best.tmp").write_text(str(x)); os.replace("../best.tmp", "../best.pt"); time.sleep(0.1)
print("loss:", Path("../best.pt").read_text())
""",
    "resume from a file": """
os.makedirs("checkpoints", exist_ok=True); path = Path("checkpoints/last.pt")
value = path.read_text() if path.exists() else str(x)
path.write_text(value); time.sleep(0.05); print("loss:", value)
""",
    "resume from the newest directory": """
checkpoints = sorted(Path("saves").glob("checkpoint-*"))
if not checkpoints:
    for step in (1, 2 + int(3 * x)):
        os.makedirs(f"saves/checkpoint-{step}"); Path(f"saves/checkpoint-{step}/state").write_text(str(x))
print("loss:", (sorted(Path("saves").glob("checkpoint-*"))[-1] / "state").read_text())
""",
    "memoized by no key": """
if not os.path.exists("features.npy"): Path("features.npy").write_text(str(x))
print("loss:", Path("features.npy").read_text())
""",
    "memoized under the name of a cache": """
if not os.path.exists("cache.pkl"): Path("cache.pkl").write_text(str(x))
print("loss:", Path("cache.pkl").read_text())
""",
    "marker that is never opened": """
offset = 1 if os.path.exists("DONE") else 0
time.sleep(0.05); Path("DONE").touch(); print("loss:", x + offset)
""",
    "marker that skips the training": """
if Path("DONE").is_file(): sys.exit()
print("loss:", x); Path("DONE").write_text("done")
""",
    "newest of a listing": """
os.makedirs("saves", exist_ok=True); newest = max(Path("saves").iterdir(), key=os.path.getmtime, default=None)
Path(f"saves/{x}").write_text(str(x)); print("loss:", newest.read_text() if newest else x)
""",
    "resume through a link": """
value = Path("latest/state").read_text() if os.path.exists("latest") else str(x)
os.mkdir(f"{x}.d"); Path(f"{x}.d/state").write_text(value)
os.symlink(f"{x}.d", f"{x}.l"); os.replace(f"{x}.l", "latest")
print("loss:", value)
""",
    "counter": """
count = int(Path("count").read_text()) if os.path.exists("count") else 0
Path("count").write_text(str(count + 1)); print("loss:", x + count)
""",
    "log that is read back": """
print(x, file=open("history.log", "a")); time.sleep(0.05)
print("loss:", Path("history.log").read_text().split()[0])
""",
    "directory that must not exist": """
os.makedirs("out"); Path("out/model").write_text(str(x)); print("loss:", x)
""",
    "opposite lock order": """
for name in "ab" if x < 0.5 else "ba":
    for _ in range(2): Path(name).write_text(str(x))
    time.sleep(0.1)
print("loss:", Path("a").read_text())
""",
}


@under_all_variants
@pytest.mark.extended
def test_shared_path_keeps_each_trials_version(project):
    result = run_script(project, SAVE_AND_LOAD_BODY, worker_count=2)
    assert_values_equal_param(result, "x")
    versions = [float((project.path / f"run/trials/{t.trial}/files/best.pt").read_text()) for t in result.trials]
    assert versions == [trial.params["x"] for trial in result.trials]
    assert "{trial_dir}" in project.last_process.stdout


def test_first_writer_reads_its_version_while_the_second_still_runs(project):
    body = """
def wait_for_lock_file(name):
    while not os.path.exists(name): time.sleep(0.01)
if x == 0.2: wait_for_lock_file("first-write.lock")
Path("best.pt").write_text(str(x))
Path("first-write.lock" if x == 0.1 else "second-write.lock").touch()
wait_for_lock_file("second-write.lock" if x == 0.1 else "first-read.lock")
print("loss:", Path("best.pt").read_text())
if x == 0.1: Path("first-read.lock").touch()
"""
    result = run_script(project, body, trial_count=2, worker_count=2, first_trials=[{"x": 0.1}, {"x": 0.2}])
    assert_values_equal_param(result, "x")


@pytest.mark.parametrize("project", ["audit"], indirect=True)
@pytest.mark.extended
def test_path_is_not_taken_over_between_claim_and_open(project):
    body = """
def delay_open(event, arguments):  # It runs after the hook that claims the path.
    if event == "open" and arguments[:2] == ("best.pt", "w"): time.sleep(1)
sys.addaudithook(delay_open)
with open("best.pt", "w") as file: file.write(str(x))
print("loss:", Path("best.pt").read_text())
"""
    project.write_file("best.pt", "original")
    assert_values_equal_param(run_script(project, body, trial_count=2, worker_count=2), "x")
    assert (project.path / "best.pt").read_text() == "original"
    assert count_events(project, "start") == 2


@under_both_mechanisms
@pytest.mark.parametrize("body", LEAKING_BODIES.values(), ids=LEAKING_BODIES)
def test_no_trial_sees_anothers_output(project, body):
    assert_values_equal_param(run_script(project, body, trial_count=5, worker_count=2), "x")


def test_shell_redirection_is_tracked(project):
    body = 'echo "loss: $1" > train.log; sleep 0.1; tail -1 train.log'
    assert_values_equal_param(run_script(project, body, header="", trial=SHELL_TRIAL, worker_count=2), "x")


def test_shell_does_not_see_anothers_marker(project):
    body = 'if [ -e DONE ]; then echo "loss: 9"; else echo "loss: $1"; : > DONE; fi'
    assert_values_equal_param(run_script(project, body, header="", trial=SHELL_TRIAL, trial_count=6), "x")


@pytest.mark.parametrize("backend", ["local", "inline"])
def test_function_does_not_resume_from_earlier_trial(project, backend):
    source = """
        from pathlib import Path
        def objective(params):
            path = Path("last.pt")
            value = float(path.read_text()) if path.exists() else params["x"]
            path.write_text(str(value))
            return value
    """
    assert_values_equal_param(project.run_experiment(source, resources={"backend": backend, "workers": 1}), "x")


@pytest.mark.extended
def test_metric_file_at_fixed_path_is_the_trials_own(project):
    body = """
with open("metrics.csv", "w") as file:
    print("loss", file=file, flush=True)
    for _ in range(2): print(x, file=file, flush=True); time.sleep(0.1)
"""
    trial = {"command": "python train.py {args}", "metrics_from": "metrics.csv"}
    result = run_script(project, body, trial=trial, worker_count=2)
    assert_values_equal_param(result, "x")
    assert {trial.steps for trial in result.trials} == {2}


@under_both_mechanisms
@pytest.mark.extended
def test_two_runs_do_not_overlap(project):
    write_script(project, SAVE_AND_LOAD_BODY, trial_count=6)
    runners = [project.start_cli("run", "hpo.yaml", "--run-dir", name, f"--set=seed={name}") for name in "12"]
    assert [runner.wait(60) for runner in runners] == [0, 0]
    for name in "12":
        assert_values_equal_param(project.load_result(name), "x")


@pytest.mark.slow
def test_continued_run_starts_clean_after_kill(project):
    write_script(project, LEAKING_BODIES["resume from a file"] + "time.sleep(0.2)", worker_count=2)
    runner = project.start_cli()
    project.wait_for_results(1)
    runner.kill()
    runner.wait()
    project.run_cli("run", "run")
    assert_values_equal_param(project.load_result(), "x")


@pytest.mark.slow
def test_waiting_does_not_count_towards_timeout(project):
    body = "with open('best.pt', 'w') as file: file.write(str(x)); time.sleep(1)\nprint('loss:', x)"
    trial = {"command": "python train.py {args}", "timeout": 4}
    result = run_script(project, body, trial=trial, trial_count=6, worker_count=6)
    assert [trial.status for trial in result.trials] == ["completed"] * 6


@under_both_mechanisms
@pytest.mark.extended
def test_harmless_sharing_causes_no_reruns(project):
    project.write_file("history.csv", "0\n")
    body = """
import fcntl
print(x, file=open("history.csv", "a"))
os.path.exists("data.lock")
with open("data.lock", "w") as lock: fcntl.flock(lock, fcntl.LOCK_EX)
if not os.path.exists("cache.bin"): Path("cache.bin").write_text("data")
assert Path("cache.bin").read_text() == "data"
os.makedirs(f"outputs/{x}"); Path(f"outputs/{x}/model").write_text(str(x))
os.symlink(str(x), f"outputs/{x}.link"); os.replace(f"outputs/{x}.link", "outputs/latest")
time.sleep(0.05); print("loss:", x)
"""
    run_script(project, body, trial_count=8, worker_count=2)
    assert count_events(project, "start") == 8
    assert len((project.path / "history.csv").read_text().split()) == 9
    assert len(list((project.path / "outputs").glob("0.*/model"))) == 8
    assert "{trial_dir}" not in project.last_process.stdout


@under_both_mechanisms
def test_log_with_header_stays_visible(project):
    body = """
if not os.access("results.csv", os.F_OK): print("x", file=open("results.csv", "w"))
print(x, file=open("results.csv", "a")); print("loss:", x)
"""
    run_script(project, body)
    assert len((project.path / "results.csv").read_text().split()) == 5


@under_both_mechanisms
def test_shared_log_that_a_trial_reads_moves_to_no_trials_directory(project):
    body = """
print(x, file=open("results.csv", "a"))
print("loss:", Path("results.csv").read_text().split()[0] if os.environ["HPO_TRIAL_DIR"].endswith("2") else x)
"""
    result = run_script(project, body)
    assert_values_equal_param(result, "x")
    [shared_log] = project.path.glob("run/shared-files/*/results.csv")
    assert len(shared_log.read_text().split()) == 3
    assert "shared-files" in project.last_process.stdout
    own_logs = list(project.path.glob("run/trials/*/files/results.csv"))
    assert [len(log.read_text().split()) for log in own_logs] == [1, 1]


@pytest.mark.extended
def test_data_opened_for_writing_is_shared_while_unchanged(project):
    project.write_file("data.bin", "0")
    body = "file = open('data.bin', 'r+'); time.sleep(0.05); print('loss:', x + float(file.read()))"
    assert_values_equal_param(run_script(project, body, worker_count=2), "x")
    assert count_events(project, "start") == 4
    assert "Warning" not in project.last_process.stdout
    assert not (project.path / "run/overwritten").exists()


@pytest.mark.extended
def test_file_changed_in_place_is_private(project):
    project.write_file("state", "0")
    body = """
with open("state", "r+") as file:
    offset = float(file.read()); file.seek(0); file.write("1")
time.sleep(0.05); print("loss:", x + offset)
"""
    assert_values_equal_param(run_script(project, body, worker_count=2), "x")
    assert (project.path / "state").read_text() == "0"


@pytest.mark.extended
def test_database_that_each_trial_recreates_is_private(project):
    body = """
import sqlite3
Path("scratch.db").unlink(missing_ok=True)
database = sqlite3.connect("scratch.db"); database.execute("create table t (x)"); database.close()
database = sqlite3.connect("scratch.db"); database.execute("insert into t values (?)", [x]); database.commit()
time.sleep(0.05); print("loss:", database.execute("select x from t").fetchone()[0])
"""
    assert_values_equal_param(run_script(project, body, worker_count=2), "x")


@pytest.mark.parametrize("worker_count", [1, 2])
def test_cache_is_verified_once_and_then_shared(project, worker_count):
    body = """
if not os.path.exists("data/features.npy"):
    print("built", file=open("builds.log", "a")); os.makedirs("data", exist_ok=True)
    Path("data/features.npy").write_text("features")
assert Path("data/features.npy").read_text() == "features"
time.sleep(0.05); print("loss:", x)
"""
    result = run_script(project, body, trial_count=8, worker_count=worker_count)
    assert_values_equal_param(result, "x")
    assert 2 <= (project.path / "builds.log").read_text().count("built") <= worker_count + 1
    assert "Warning" not in project.last_process.stdout


def test_archive_that_is_only_tested_for_stays_a_cache(project):
    body = """
if not os.path.exists("data.zip"):
    print("built", file=open("builds.log", "a")); os.makedirs("data", exist_ok=True)
    Path("data.zip").write_text("archive"); Path("data/rows").write_text("rows")
assert Path("data/rows").read_text() == "rows"
print("loss:", x)
"""
    assert_values_equal_param(run_script(project, body, trial_count=5), "x")
    assert (project.path / "builds.log").read_text().count("built") == 2


def test_cache_is_not_shared_across_a_parameter_that_it_may_depend_on(project):
    body = """
kind = sys.argv[2][-1]
if not os.path.exists("features.npy"): Path("features.npy").write_text(kind)
print("loss:", Path("features.npy").read_text())
"""
    space = SEARCH_MANIFEST["search_space"] | {"kind": {"values": [1, 2]}}
    first_trials = [{"x": 0.1, "kind": 1}, {"x": 0.2, "kind": 1}, {"x": 0.3, "kind": 1}, {"x": 0.4, "kind": 2}]
    assert_values_equal_param(run_script(project, body, search_space=space, first_trials=first_trials), "kind")


@pytest.mark.slow
def test_unrelated_edits_cause_no_reruns(project):
    write_script(project, "time.sleep(0.05); print('loss:', x)", trial_count=8, worker_count=2)
    runner = project.start_cli()
    wait_until(lambda: project.write_file("paper.tex", str(runner.pid)) and runner.poll() is not None)
    assert count_events(project, "start") == 8
