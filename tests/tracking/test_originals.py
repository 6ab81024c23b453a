"""The user's files are as they were after a run, a dry run and `hpo init`, however those end."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from helpers.commands import assert_values_equal_param
from helpers.project import is_process_alive, wait_until
from helpers.tracking import (
    SHELL_TRIAL,
    run_script,
    snapshot_directory,
    under_all_variants,
    under_both_mechanisms,
    write_script,
)

DESTRUCTIVE_BODY = """
Path("model.pt").write_text(str(x))
Path("linked.pt").write_text("through a symbolic link")
Path("../outside.pt").write_text("outside the project")
with open("patched.bin", "r+") as file: file.write("X")
os.rename("renamed.txt", "renamed.bak")
with open("renamed.bak", "w") as file: file.write("under its new name")
os.remove("renamed.bak")
Path("new.tmp").write_text("replacement"); os.replace("new.tmp", "replaced.txt")
shutil.rmtree("tree")
os.rename("moved", "moved.old"); shutil.rmtree("moved.old")
print("loss:", x)
"""
BLOCKING_BODY = """
Path("model.pt").write_text("trial")
os.makedirs("outputs/deep", exist_ok=True); Path("outputs/deep/pid").write_text(str(os.getpid()))
while not os.path.exists("../gate"): time.sleep(0.01)
print("loss:", x)
"""
DRY_RUN = ("validate", "hpo.yaml", "--dry-run")
INIT = ("init", "--", "python", "train.py", "--x=0.5")
RUN = ("run", "hpo.yaml", "--run-dir", "run")


def write_user_files(project):
    for name in ("model.pt", "patched.bin", "renamed.txt", "replaced.txt", "tree/a/b.txt", "moved/c.txt"):
        project.write_file(name, f"original {name}").chmod(0o640)
    project.write_file("../storage/target.pt", "original target")
    project.write_file("../outside.pt", "original outside")
    (project.path / "linked.pt").symlink_to("../storage/target.pt")
    os.link(project.path / "model.pt", project.path / "model-link.pt")
    (project.path / "tree/empty").mkdir(0o750)


def snapshot_user_files(project):
    snapshot = snapshot_directory(project.path.parent, ignored=("state",))
    return {path: entry for path, entry in snapshot.items() if not path.startswith(("project/run", "project/hpo."))}


def start_blocked_trial(project, arguments):
    """Start `hpo` with `arguments`, and return it and its trial's process id once the trial has written its files."""
    if arguments == INIT:
        (project.path / "hpo.yaml").unlink()
    process = project.start_cli(*arguments)
    pid_path = project.path / "outputs/deep/pid"
    return process, int(wait_until(lambda: pid_path.exists() and pid_path.read_text()))


@under_all_variants
@pytest.mark.parametrize("arguments", [RUN, DRY_RUN], ids=["run", "dry run"])
@pytest.mark.extended
def test_every_kind_of_change_is_undone(project, arguments):
    write_user_files(project)
    write_script(project, DESTRUCTIVE_BODY, trial_count=2)
    expected = snapshot_user_files(project)
    output = project.run_cli(*arguments).stdout
    assert snapshot_user_files(project) == expected
    assert (project.path / "model.pt").samefile(project.path / "model-link.pt")
    assert "has been restored" in output


def test_init_undoes_writes_of_any_program(project):
    write_user_files(project)
    project.write_file("train.sh", "echo new > model.pt; rm -r tree; mkdir out; echo 1 > out/a; echo val_loss=1")
    expected = snapshot_user_files(project)
    process = project.run_cli("init", "--", "sh", "train.sh", exit_code=1)
    assert snapshot_user_files(project) == expected
    assert "model.pt" in process.stderr


def test_trial_version_of_user_file_is_kept(project):
    project.write_file("model.pt", "original")
    result = run_script(project, 'echo $1 > model.pt; echo "loss: $1"', header="", trial=SHELL_TRIAL)
    version_path = project.path / f"run/trials/{result.best.trial}/files/model.pt"
    assert float(version_path.read_text()) == result.best.params["x"]


def test_file_renamed_while_open_is_restored(project):
    project.write_file("model.pt", "original")
    body = "with open('model.tmp', 'w') as file: file.write('new'); os.replace('model.tmp', 'model.pt')"
    run_script(project, f"{body}\nprint('loss:', x)", trial_count=1)
    assert (project.path / "model.pt").read_text() == "original"


def test_large_file_is_not_copied(project):
    with project.write_file("model.pt", "original").open("r+b") as file:
        file.truncate(1 << 40)  # Sparse, and larger than the disk.
    inode = (project.path / "model.pt").stat().st_ino
    run_script(project, 'echo $1 > model.pt; echo "loss: $1"', header="", trial=SHELL_TRIAL, trial_count=2)
    assert (project.path / "model.pt").stat().st_ino == inode
    assert (project.path / "model.pt").stat().st_size == 1 << 40


def test_file_on_another_file_system_is_restored(project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        if os.stat(directory).st_dev == project.path.stat().st_dev:
            pytest.skip("needs a second file system")
        path = Path(directory, "model.pt")
        path.write_text("original")
        os.link(path, f"{path}.link")
        run_script(project, f'echo $1 > {path}; echo "loss: $1"', header="", trial=SHELL_TRIAL, trial_count=2)
        assert path.read_text() == "original"
        assert path.samefile(f"{path}.link")


@under_both_mechanisms
@pytest.mark.slow
def test_native_writers_are_tracked(project):
    project.write_file("../best.pt", "original")
    body = "import torch; torch.save(x, '../best.pt'); print('loss:', torch.load('../best.pt'))"
    result = run_script(project, body, trial_count=1)
    assert result.best.value == result.best.params["x"]
    assert (project.path.parent / "best.pt").read_bytes() == b"original"


def test_untouched_files_are_not_copied(project):
    project.write_file("private/key.json", "unrelated secret")
    run_script(project, "print('loss:', x)", trial_count=1)
    run_files = [path for path in (project.path / "run").rglob("*") if path.is_file()]
    assert not any(b"unrelated secret" in path.read_bytes() for path in run_files)


@under_both_mechanisms
@pytest.mark.parametrize("arguments", [DRY_RUN, INIT], ids=["dry run", "init"])
@pytest.mark.extended
def test_concurrent_edits_are_left_alone(project, arguments):
    project.write_file("paper.tex", "draft 1")
    project.write_file("obsolete.txt", "old")
    write_script(project, BLOCKING_BODY)
    process, _ = start_blocked_trial(project, arguments)
    project.write_file("paper.tex", "draft 2")
    project.write_file("outputs/deep/notes.md", "in a directory that the trial made")
    (project.path / "obsolete.txt").unlink()
    project.write_file("../gate", "")
    assert process.wait(60) == (1 if arguments == INIT else 0)  # No validation metric is reported.
    assert (project.path / "paper.tex").read_text() == "draft 2"
    assert os.listdir(project.path / "outputs/deep") == ["notes.md"]
    assert not (project.path / "obsolete.txt").exists()


@pytest.mark.extended
def test_another_jobs_write_to_the_same_file_is_kept(project):
    project.write_file("model.pt", "epoch 1")
    write_script(project, BLOCKING_BODY)
    process, _ = start_blocked_trial(project, DRY_RUN)
    project.write_file("model.pt", "epoch 2")
    process.terminate()
    output, _ = process.communicate(timeout=60)
    assert (project.path / "model.pt").read_text() == "epoch 2"
    assert Path(output.split("before the trial is ")[1].strip().split()[0]).read_text() == "epoch 1"


@pytest.mark.parametrize(
    ("project", "arguments", "signal_number"),
    [
        ("seccomp", DRY_RUN, signal.SIGTERM),
        ("audit", DRY_RUN, signal.SIGKILL),
        ("unprivileged", DRY_RUN, signal.SIGKILL),
        ("seccomp", INIT, signal.SIGHUP),
        ("seccomp", INIT, signal.SIGKILL),
        ("audit", INIT, signal.SIGTERM),
    ],
    indirect=["project"],
)
def test_signal_undoes_changes_and_ends_script(project, arguments, signal_number):
    project.write_file("model.pt", "original")
    write_script(project, BLOCKING_BODY)
    expected = snapshot_user_files(project)
    process, trial_pid = start_blocked_trial(project, arguments)
    process.send_signal(signal_number)
    process.wait(60)
    wait_until(lambda: not is_process_alive(trial_pid))
    wait_until(lambda: not (project.path / "outputs").exists())
    assert snapshot_user_files(project) == expected


@pytest.mark.extended
def test_next_command_recovers_after_all_processes_were_killed(project):
    import psutil

    project.write_file("model.pt", "original")
    write_script(project, BLOCKING_BODY)
    process, _ = start_blocked_trial(project, RUN)
    state_home = os.environ["XDG_STATE_HOME"]
    candidates = psutil.process_iter(["environ", "pid"])
    own_processes = [p for p in candidates if (p.info["environ"] or {}).get("XDG_STATE_HOME") == state_home]
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for own_process in own_processes:
            own_process.send_signal(signal_number)
    process.wait(60)
    wait_until(lambda: not any(is_process_alive(p.pid) for p in own_processes))
    assert (project.path / "model.pt").read_text() == "trial"
    write_script(project, "print('loss:', x)")
    project.run_cli(*DRY_RUN)
    assert (project.path / "model.pt").read_text() == "original"


@pytest.mark.parametrize("full_directory", ["state", "project"])
def test_full_disk_loses_nothing(project, full_directory):
    """With no room for the backup the write is refused. With no room for the trial's version it is undone."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    write_script(project, "Path('model.pt').write_bytes(bytes(4 << 20)); print('loss:', x)")
    script = f"""
        set -e; cp -r project saved; mkdir -p state; mount -t tmpfs -o size=3m tmpfs {full_directory}
        cp saved/* project; cd project; yes | head -c {"4M" if full_directory == "state" else "2M"} > model.pt
        cksum model.pt; hpo validate hpo.yaml --dry-run >&2 || true; cksum model.pt
    """
    process = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script], cwd=project.path.parent, capture_output=True, text=True
    )
    checksum_before, checksum_after = process.stdout.splitlines()
    assert checksum_after == checksum_before
    assert "No space left on device" in process.stderr


@under_both_mechanisms
def test_database_is_restored(project):
    with closing(sqlite3.connect(project.path / "log.db")) as database:
        database.execute("create table results (x)")
    original_content = (project.path / "log.db").read_bytes()
    body = """
import sqlite3
database = sqlite3.connect("log.db"); database.execute("insert into results values (?)", [x]); database.commit()
print("loss:", database.execute("select sum(x) from results").fetchone()[0])
"""
    assert_values_equal_param(run_script(project, body, worker_count=2), "x")
    assert (project.path / "log.db").read_bytes() == original_content


def test_dry_run_undoes_appends_but_not_another_programs(project):
    log_path = project.write_file("train.log", "before\n")
    write_script(project, "print('trial', file=open('train.log', 'a'))" + BLOCKING_BODY)
    with log_path.open("a", buffering=1) as other_job:
        process, _ = start_blocked_trial(project, DRY_RUN)
        other_job.write("during\n")
        project.write_file("../gate", "")
        process.wait(60)
        other_job.write("after\n")
    assert log_path.read_text() == "before\nduring\nafter\n"


@pytest.mark.parametrize("project", ["unprivileged"], indirect=True)
@pytest.mark.extended
def test_setuid_launcher_falls_back_to_audit_hook(project):
    if not (os.path.exists("/usr/bin/mount") and os.stat("/usr/bin/mount").st_mode & 0o4000):
        pytest.skip("needs a setuid program")
    project.write_file("model.pt", "original")
    trial = {"command": f"sh -c 'mount --version && {sys.executable} train.py --x=$0' {{x}}"}
    result = run_script(project, "Path('model.pt').write_text('trial'); print('loss:', x)", trial=trial)
    assert [trial.status for trial in result.trials] == ["completed"] * 4
    assert project.last_process.stdout.count("needs setuid privileges") == 1
    assert (project.path / "model.pt").read_text() == "original"
