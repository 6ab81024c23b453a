"""A forked command starts and ends as it does in a new interpreter."""

import gzip
import os
import sys
from pathlib import Path

import pytest

from helpers.forking import assert_forked_equals_cold, require_interpreter, run_script
from helpers.inspection import get_values

DESCRIBE_PROCESS = """
    import os, signal, sys
    print(sorted(globals()), __name__, __file__, __package__, __doc__, getattr(__spec__, "name", None))
    print(sys.argv, getattr(sys, "orig_argv", [""])[1:], sys.path, sys.flags, os.getcwd(), sys.stdin.read())
    print(signal.getsignal(signal.SIGCHLD), signal.getsignal(signal.SIGINT), signal.set_wakeup_fd(-1))
    print(sorted(os.environ), "loss", 0)
"""
ENDINGS = {
    "exception": "def train(): 1 / 0\ntrain()",
    "exception in a library": "import json\njson.loads('x')",
    "syntax error": "def",
    "exit code": "raise SystemExit(259)",
    "exit message": "raise SystemExit('no data')",
    "interrupt": "raise KeyboardInterrupt",
    "signal": "import os\nos.abort()",
    "excepthook": "import sys\nsys.excepthook = lambda *args: print('hook', sys.exc_info()[0])\n1 / 0",
    "thread, then exit handler": """
import atexit, threading, time
atexit.register(print, "exit handler")
threading.Thread(target=lambda: (time.sleep(0.05), print("thread"))).start()
threading.Thread(target=time.sleep, args=[600], daemon=True).start()""",
    "finalizer": "class Writer:\n    def __del__(self): print('deleted')\nwriter = Writer()",
    "buffered output": "import sys\nsys.stdout = open(1, 'w', closefd=False)\nprint('buffered')",
}


@pytest.mark.parametrize(
    "command",
    ["python train.py {x}", "python -O -W ignore ./train.py {x}", "python -m train {x}", "./console-script {x}"],
)
@pytest.mark.extended
def test_process_looks_as_cold(project, command):
    script_path = project.write_file(
        "console-script", f"#!{sys.executable}\n" + DESCRIBE_PROCESS.replace("\n    ", "\n")
    )
    script_path.chmod(0o755)
    assert_forked_equals_cold(project, DESCRIBE_PROCESS, command=command, values=(0, 1))


@pytest.mark.parametrize("command", ["python train.py {x}", "python -m train {x}", "console-script {x}"])
def test_command_is_forked(project, install, monkeypatch, command):
    install()
    source = "import os, marker\nprint('loss', int(marker.IMPORTING_PID != os.getpid()))"
    project.write_file("bin/console-script", f"#!/usr/bin/env python3\n{source}").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.path / "bin"), prepend=os.pathsep)
    assert get_values(run_script(project, source, command, values=(0, 1))) == [1, 1]


@pytest.mark.parametrize("source", ENDINGS.values(), ids=ENDINGS)
@pytest.mark.extended
def test_program_ends_as_cold(project, source):
    assert_forked_equals_cold(project, source, values=(0, 1), exit_code=1)


def test_unclosed_files_are_complete(project, install):
    install(library="FILES = []")
    source = """
        import gzip, os, library
        os.chdir(os.environ["HPO_TRIAL_DIR"])
        plain = open("plain", "w")
        library.FILES.append(gzip.open("compressed", "wt"))
        for file in (plain, *library.FILES):
            file.write("text")
        print("loss 0")
    """
    directory = Path(run_script(project, source, values=(0, 1)).trials[1].dir)
    assert (directory / "plain").read_text() == "text"
    assert gzip.decompress((directory / "compressed").read_bytes()) == b"text"


def test_project_may_shadow_a_standard_module(project):
    project.write_file("random.py", "VALUE = 7")
    assert get_values(run_script(project, "import random\nprint('loss', random.VALUE)")) == [7, 7, 7]


def test_interpreter_variable_may_differ_between_trials(project):
    assert_forked_equals_cold(project, "print('loss', hash('a') % 1000)", env={"PYTHONHASHSEED": "{x}"})


@pytest.mark.slow
def test_data_loader_works_under_each_start_method(project):
    source = """
        import os, sys
        import torch
        if __name__ == "__main__":
            unseeded = torch.rand(1).item()
            torch.manual_seed(0)
            loader = torch.utils.data.DataLoader(range(4), 4, True, num_workers=1, multiprocessing_context=sys.argv[1])
            print(f"loss={int(''.join(map(str, next(iter(loader)).tolist())))} unseeded={unseeded}")
    """
    result = run_script(project, source, values=("fork", "forkserver", "spawn"))
    assert [trial.status for trial in result.trials] == ["completed"] * 3
    assert len(set(get_values(result))) == 1
    assert len({trial.metrics["unseeded"] for trial in result.trials}) == 3


def test_oldest_supported_python(project):
    require_interpreter("python3.8")
    assert_forked_equals_cold(project, DESCRIBE_PROCESS, command="python3.8 train.py {x}")
