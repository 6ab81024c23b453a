"""Starts the watchdog process, and tells it which workers exist."""

import subprocess
import sys
from collections.abc import Sequence

from hpo_cli.core.diagnostic_log import suppress_and_log


class WatchdogClient:
    """The watchdog keeps `held_descriptors`, such as a run's lock, open until it has cleaned up."""

    def __init__(self, held_descriptors: Sequence[int] = ()) -> None:
        self._process = subprocess.Popen(
            build_module_command("backends.watchdog"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,  # The watchdog detaches, so only EOF here shows that it has exited.
            bufsize=0,
            pass_fds=held_descriptors,
            start_new_session=True,
        )

    def add_worker(self, pid: int, worker_id: str) -> None:
        self._send_line(f"{pid} {worker_id}")

    def remove_worker(self, pid: int) -> None:
        self._send_line(str(pid))

    def close(self) -> None:
        self._send_line("close")
        self._process.communicate()

    def _send_line(self, line: str) -> None:
        assert self._process.stdin
        with suppress_and_log(BrokenPipeError):  # The run can continue without a watchdog.
            self._process.stdin.write(f"{line}\n".encode())


def build_module_command(module_name: str) -> list[str]:
    # -P keeps the working directory off sys.path, so that the user's files cannot shadow hpo's imports.
    return [sys.executable, "-P", "-m", f"hpo_cli.{module_name}"]
