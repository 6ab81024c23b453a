"""Run `hpo` in a child of a fork server that has preloaded the imports, which dominate a short run.

`Project.start_cli` and `Project.run_cli(..., use_subprocess=True)` run the installed executable instead.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hpo_cli.cli import main
from hpo_cli.manifest.schema import Manifest

_CONTEXT = multiprocessing.get_context("forkserver")
_COMMAND_MODULES = (
    "app",
    "run_command",
    "report_command",
    "validate_command",
    "replay_command",
    "scaffold_commands",
    "control_commands",
)
_CONTEXT.set_forkserver_preload(
    ["scipy.linalg", "scipy.special", *(f"hpo_cli.cli.{name}" for name in _COMMAND_MODULES), __name__]
)
Manifest.model_rebuild()  # Otherwise each child would build the deferred schema.


def run_forked(command, cwd, env, timeout):
    """Run `command` like `subprocess.run(capture_output=True, text=True)`, with `timeout` in seconds."""
    with tempfile.TemporaryDirectory() as output_directory:
        output_paths = Path(output_directory, "stdout"), Path(output_directory, "stderr")
        process = _CONTEXT.Process(target=_run_in_child, args=(command, cwd, dict(env), output_paths))
        process.start()
        process.join(timeout)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(command, timeout)
        return subprocess.CompletedProcess(command, process.exitcode, *(path.read_text() for path in output_paths))


def _run_in_child(command, cwd, env, output_paths):
    """Adopt `cwd` and `env`, redirect stdout and stderr to `output_paths`, and run the CLI."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = command
    main()
