"""Results stay right where a daemon runs the trial, or where the audit hook misses a shell's files."""

import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading

import pytest

from helpers.project import wait_until
from helpers.tracking import count_events, write_script

pytestmark = pytest.mark.extended

CLIENT_SOURCE = """
import _socket, os, sys
client = _socket.socket(_socket.AF_UNIX)
client.connect("{socket_path}")
client.sendall("\\0".join([os.environ["HPO_TRIAL_DIR"], *sys.argv[1:]]).encode())
client.shutdown(1)
os.write(1, client.recv(65536))
"""
RESUMING_SCRIPT = '[ -f model.txt ] || echo "$1" > model.txt\necho "loss: $(cat model.txt)"'


@pytest.fixture
def daemon_trial(project):
    """A `trial` section whose launcher is a mock `docker`: this process runs the script, outside the trial's tree."""
    socket_path = project.path.parent / "daemon"
    project.write_file("../client.py", CLIENT_SOURCE.format(socket_path=socket_path))
    project.write_file("../docker", f'#!/bin/sh\nexec {sys.executable} -IS ../client.py "$@"').chmod(0o755)

    def serve_requests():
        while True:
            with listener.accept()[0] as connection, connection.makefile() as stream:
                if not (request := stream.read()):
                    return
                trial_directory, *arguments = request.split("\0")
                environment = {"HPO_TRIAL_DIR": trial_directory, "PATH": "/usr/bin:/bin"}
                process = subprocess.run(arguments, cwd=project.path, env=environment, capture_output=True)
                connection.sendall(process.stdout)

    with socket.create_server(str(socket_path), family=socket.AF_UNIX) as listener:
        thread = threading.Thread(target=serve_requests, daemon=True)
        thread.start()
        yield {"command": f"../docker {shutil.which('sh')} train.py {{x}}"}
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(socket_path))
        thread.join()


def run_trials(project, exit_code=0):
    return project.run_cli("run", "hpo.yaml", "--run-dir", "run", exit_code=exit_code)


@pytest.mark.parametrize("project", ["seccomp", "audit"], indirect=True)
def test_shared_output_stops_run_and_offered_fix_gives_own_results(project, daemon_trial):
    write_script(project, RESUMING_SCRIPT, header="", trial=daemon_trial, worker_count=2)
    process = run_trials(project, exit_code=1)
    assert project.load_result().best is None
    leftover = (project.path / "model.txt").read_text()

    project.run_cli("run", "run", *shlex.split(re.search(r"--set .*", process.stdout + process.stderr)[0]))
    trials = project.load_result().trials
    assert [trial.value for trial in trials] == [trial.params["x"] for trial in trials]
    assert float((project.path / "run/trials/3/files/model.txt").read_text()) == trials[3].params["x"]
    assert (project.path / "model.txt").read_text() == leftover


def test_declared_directory_starts_without_files(project, daemon_trial):
    script = 'mkdir -p out; touch "out/$1"; echo "loss: $(ls out | wc -l)"'
    write_script(project, script, header="", trial=daemon_trial | {"outputs": ["out"]}, worker_count=2)
    run_trials(project)
    assert [trial.value for trial in project.load_result().trials] == [1] * 4


def test_file_that_untracked_process_may_read_is_an_input(project, daemon_trial):
    project.write_file("src/offset.sh", "offset=0")
    project.write_file("log.txt", "")
    script = '. src/offset.sh; echo started >> log.txt; echo "$1" > "$HPO_TRIAL_DIR/model.txt"; echo "loss: $offset"'
    write_script(project, script, header="", trial=daemon_trial, trial_count=1)
    assert "cannot see the files of what `docker` starts" in run_trials(project).stdout
    project.write_file("notes.md", "not an input")
    run_trials(project)
    assert count_events(project, "edit") == 0
    project.write_file("src/offset.sh", "offset=1")
    run_trials(project)
    assert project.load_result().best.value == 1


def test_file_that_user_creates_later_costs_one_attempt(project, daemon_trial):
    wait = "touch run/waiting; until [ -f results.csv ]; do sleep 0.01; done"
    script = f'case "$HPO_TRIAL_DIR" in */1) {wait};; esac; echo "loss: $1"'
    write_script(project, script, header="", trial=daemon_trial, trial_count=2)
    runner = project.start_cli()
    wait_until((project.path / "run/waiting").exists)
    path = project.write_file("results.csv", "")
    assert runner.wait(60) == 0
    assert count_events(project, "retry") == 1
    assert path.exists()


@pytest.mark.parametrize("pattern", [".", "..", "*", "data/**"])
def test_output_that_covers_other_files_is_refused(project, pattern):
    write_script(project, "", trial={"command": "sh train.py {x}", "outputs": [pattern]})
    assert "covers a whole directory" in project.run_cli("validate", "hpo.yaml", exit_code=2).stderr
