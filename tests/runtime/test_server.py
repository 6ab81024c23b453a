"""The fork server shares a function's module where that is safe, and its failures cost no result."""

import subprocess
import sys
from pathlib import Path

import pytest

from helpers.forking import read_logs, require_interpreter, run_script
from helpers.inspection import get_statuses, get_values, read_run
from helpers.project import SEARCH_MANIFEST

THREE_TRIALS = {"max_trials": 3}
REPORT_SHARED = """
IMPORTING_PID = os.getpid()
def objective(params):
    return int(IMPORTING_PID != os.getpid())
"""
UNSHARABLE_MODULES = {
    "starts a thread": "import threading, time; threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
    "registers an exit handler": "import atexit; atexit.register(print)",
    "opens a socket or a pipe": "PIPE = os.pipe()",
    "maps writable shared memory": "import mmap; BUFFER = mmap.mmap(-1, 8)",
}


@pytest.mark.parametrize(("reason", "source"), UNSHARABLE_MODULES.items(), ids=UNSHARABLE_MODULES)
def test_unsharable_module_is_imported_by_each_trial(project, reason, source):
    result = project.run_experiment(f"import os\n{source}{REPORT_SHARED}", training=THREE_TRIALS)
    assert get_values(result) == [0, 0, 0]
    assert any(reason in warning for warning in read_run(project).history.warnings)


def test_module_that_reads_a_trials_variable_sees_its_own(project):
    source = "import os\nSEED = int(os.environ['HPO_SEED'])\ndef objective(params): return SEED"
    result = project.run_experiment(source, training=THREE_TRIALS)
    assert get_values(result) == [trial.seed for trial in result.trials]


@pytest.mark.slow
def test_module_that_used_openmp_is_shared(project):
    source = """
        import os, torch
        DATA = torch.ones(1 << 20).exp()
        IMPORTING_PID = os.getpid()
        def objective(params):
            return {"loss": DATA.log().sum(), "is_shared": int(IMPORTING_PID != os.getpid())}
    """
    result = project.run_experiment(
        source, trial=SEARCH_MANIFEST["trial"] | {"timeout": 60, "env": {"OMP_NUM_THREADS": "2"}}, training=THREE_TRIALS
    )
    assert [trial.metrics for trial in result.trials] == [
        {"loss": pytest.approx(1 << 20, rel=1e-4), "is_shared": 1}
    ] * 3


def test_unseeded_generator_of_module_differs_between_trials(project):
    source = "import numpy\nRNG = numpy.random.default_rng()\ndef objective(params): return RNG.random()"
    assert len(set(get_values(project.run_experiment(source, training=THREE_TRIALS)))) == 3


def test_temporary_directory_of_module_lasts_for_the_run(project):
    source = """
        import os, tempfile
        DIRECTORY = tempfile.TemporaryDirectory()
        def objective(params):
            print(DIRECTORY.name)
            return int(os.path.isdir(DIRECTORY.name))
    """
    result = project.run_experiment(source, training=THREE_TRIALS)
    assert get_values(result) == [1, 1, 1]
    assert not Path(read_logs(result)[0].strip()).exists()


def test_exit_handler_of_trial_does_not_delete_inherited_directory(project):
    project.write_file("media.py", "import tempfile\nDIRECTORY = tempfile.TemporaryDirectory()")
    source = """
        import atexit, os, media
        def objective(params):
            atexit.register(media.DIRECTORY.cleanup)
            return int(os.path.isdir(media.DIRECTORY.name))
    """
    assert get_values(project.run_experiment(source, training=THREE_TRIALS)) == [1, 1, 1]


@pytest.mark.parametrize("handler", ["shutil.rmtree, PATH", "lambda: shutil.rmtree(PATH)"])
def test_directory_that_library_deletes_on_exit_exists_in_each_trial(project, handler):
    library = f"import atexit, shutil, tempfile\nPATH = tempfile.mkdtemp()\natexit.register({handler})"
    project.write_file("site-packages/scratch_library.py", library)
    source = """
        import os, sys
        sys.path.append("site-packages")
        import scratch_library
        def objective(params):
            return int(os.path.isdir(scratch_library.PATH))
    """
    assert get_values(project.run_experiment(source, training=THREE_TRIALS)) == [1, 1, 1]


def test_file_opened_by_module_gets_each_write_once(project):
    source = """
        LOG = open("events.log", "a")
        LOG.write("import ")
        def objective(params):
            return LOG.write("trial ")
    """
    project.run_experiment(source, training=THREE_TRIALS)
    assert (project.path / "events.log").read_text() == "import trial trial trial "


@pytest.mark.extended
def test_function_may_leave_a_thread_running(project):
    source = """
        import threading, time
        def objective(params):
            threading.Thread(target=time.sleep, args=[600]).start()
            return 1
    """
    assert get_values(project.run_experiment(source, training={"max_trials": 1})) == [1]


KILL_SERVER = "b'bootstrap.py' in open(f'/proc/{os.getppid()}/cmdline', 'rb').read() and os.kill(os.getppid(), 9)"


@pytest.mark.extended
def test_killed_server_costs_no_command_result(project):
    source = f"""
        import os, sys, time
        {KILL_SERVER}
        time.sleep(0.05)
        print("loss", sys.argv[1])
        sys.exit(sys.argv[1] == "1")
    """
    result = run_script(project, source, values=range(5))
    assert get_statuses(result) == ["completed", "failed", "completed", "completed", "completed"]


@pytest.mark.extended
def test_killed_server_costs_no_function_result(project):
    source = f"import os, time\ndef objective(params):\n    {KILL_SERVER}\n    time.sleep(0.05)\n    return params['x']"
    result = project.run_experiment(source, training={"max_trials": 5})
    assert get_values(result) == [trial.params["x"] for trial in result.trials]


def test_library_that_crashes_the_server_starts_cold(project, install):
    install(library="import os, sys\nif sys._getframe().f_back and 'bootstrap' in sys.orig_argv[1]: os.abort()")
    assert get_values(run_script(project, "import library, sys\nprint('loss', sys.argv[1])")) == [0, 1, 2]


@pytest.mark.parametrize("base_interpreter", [sys.executable, "python3.8"], ids=["current", "oldest"])
def test_function_runs_in_another_environment(project, base_interpreter):
    require_interpreter(base_interpreter)
    subprocess.run([base_interpreter, "-m", "venv", "--without-pip", project.path / "env"], check=True)
    source = """
        import sys
        def objective(params):
            print(sys.prefix)
            yield {"loss": params["x"], "note": None}
    """
    result = project.run_experiment(source, trial=SEARCH_MANIFEST["trial"] | {"python": "env/bin/python"})
    assert set(read_logs(result)) == {f"{project.path / 'env'}\n"}


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        ({"function": "train.py:objective", "python": "env/bin/python"}, "there is no executable"),
        ({"command": "python train.py {args}", "python": "python"}, "a command names its own interpreter"),
    ],
)
def test_unusable_interpreter_is_rejected(project, trial, message):
    project.write_experiment("", trial=trial)
    assert message in project.run_cli("validate", "hpo.yaml", exit_code=2).stderr
