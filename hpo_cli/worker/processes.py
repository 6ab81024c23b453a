"""Finds and terminates process trees. psutil is imported only when there is a process to terminate."""

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING

from hpo_cli.core.diagnostic_log import suppress_and_log

if TYPE_CHECKING:
    from psutil import Process

WORKER_ID_VARIABLE = "HPO_WORKER"
"""Holds a worker's unique id. Its descendants inherit it, even if they change their process group or parent."""
EXIT_GRACE_SECONDS = 5.0
"""The time that an interrupted trial has for its `finally` blocks and exit handlers."""

_SIGNAL_TIMEOUT_SECONDS = 1.0
_EXIT_POLL_INTERVAL_SECONDS = 0.002
_WRITE_POLL_INTERVAL_SECONDS = 0.01
_WRITE_STALL_TIMEOUT_SECONDS = 2.0
_WRITE_TIMEOUT_SECONDS = 300.0
_MAX_TERMINATION_PASSES = 3
_LOG_FILE_PATTERN = re.compile(
    r"(?i)(?<![a-z])logs?(?![a-z])|tfevents|\.(?:out|err|csv|tsv|jsonl|wandb|lock|db|sqlite\d?)(?:-\w+)?\Z"
)
_PR_SET_CHILD_SUBREAPER = 36
_PERSISTENT_HELPER_NAMES = (
    "resource_tracker",
    "multiprocessing.forkserver",
    "loky.backend",
    "torch_shm_manager",
    "compile_worker",
    "wandb-core",
)
"""Helper processes of libraries. They exit by themselves when their trial has, some after cleaning up."""


def terminate_process_tree(pid: int) -> None:
    """Terminate the process `pid` and its descendants."""
    _terminate_processes(_list_process_tree(pid))


def interrupt_process_tree(pid: int, poll: Callable[[], int | None], wait_for_writes: bool = True) -> None:
    """End the process `pid` and its descendants as Ctrl-C would, and terminate those that outlast the grace period.

    Args:
        pid: The root of the tree.
        poll: Returns the root's return code, or None while it runs.
        wait_for_writes: Whether to let the processes finish saving files first.
    """
    import psutil

    processes = _list_process_tree(pid)
    if wait_for_writes:
        _send_sigint_after_writes(pid)
    else:
        for process in processes:
            with suppress_and_log(psutil.Error):
                process.send_signal(signal.SIGINT)

    def has_tree_exited() -> bool:
        return poll() is not None and not any(map(_is_alive, processes))

    if not wait_until(has_tree_exited, EXIT_GRACE_SECONDS):
        _terminate_processes({*processes, *(_list_process_tree(pid) if poll() is None else ())})


def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Poll `condition` for up to `timeout` seconds, and return whether it came true."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_EXIT_POLL_INTERVAL_SECONDS)
    return True


def is_log_file(path: str) -> bool:
    """Return whether the name of `path` suggests a log or another file that stays open, and not a checkpoint."""
    return bool(_LOG_FILE_PATTERN.search(os.path.basename(path)))


def _send_sigint_after_writes(pid: int) -> None:
    """Send SIGINT to the tree under `pid` once it is writing only logs, or its writes have stalled or timed out.

    Scripts often save a checkpoint right after a report. The tree is suspended during each poll, so that no write
    can begin between the check and the signal.
    """
    import psutil

    last_progress_time = time.monotonic()
    deadline = last_progress_time + _WRITE_TIMEOUT_SECONDS
    previous_positions: set[tuple[str, int]] = set()
    while True:
        processes = _list_process_tree(pid)
        write_positions = set()
        for process in processes:
            with suppress_and_log(psutil.Error):
                process.suspend()
                for file in process.open_files():
                    if (file.mode == "w" or "+" in file.mode) and not is_log_file(file.path):
                        write_positions.add((file.path, file.position))
        if write_positions != previous_positions:
            last_progress_time = time.monotonic()
            previous_positions = write_positions
        has_timed_out = time.monotonic() > min(last_progress_time + _WRITE_STALL_TIMEOUT_SECONDS, deadline)
        should_interrupt = not write_positions or has_timed_out
        for process in processes:
            with suppress_and_log(psutil.Error):
                if should_interrupt:
                    process.send_signal(signal.SIGINT)
                process.resume()
        if should_interrupt:
            return
        time.sleep(_WRITE_POLL_INTERVAL_SECONDS)


def terminate_workers(worker_ids: Collection[str], process_groups: Collection[int]) -> None:
    """Terminate each process that has one of `worker_ids` or is in one of `process_groups`, with its descendants.

    This also finds the remaining descendants of a worker that has already exited.
    """
    import psutil

    for _ in range(_MAX_TERMINATION_PASSES):  # A process may start another while it is being terminated.
        targets = []
        children_by_pid: dict[int, list[Process]] = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):  # Other users' processes cannot be inspected.
                if _has_exited(process):
                    continue
                children_by_pid.setdefault(process.ppid(), []).append(process)
                if os.getpgid(process.pid) in process_groups or process.environ().get(WORKER_ID_VARIABLE) in worker_ids:
                    targets.append(process)
        for process in targets:  # The list grows during the loop, which makes this a breadth-first traversal.
            targets += children_by_pid.pop(process.pid, [])
        if not targets:
            return
        _terminate_processes(set(targets))


def enable_subreaper() -> None:
    """On Linux, adopt orphaned descendants such as daemons, and make the OOM killer prefer this process."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        with suppress_and_log(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write("500")


def terminate_leftover_children(server_pid: int | None = None) -> None:
    """Terminate and reap the processes that finished trials left behind, but not the fork server `server_pid`."""
    child_pids = _list_child_pids() - {server_pid}
    if not child_pids:
        return
    import psutil

    targets = []
    for pid in child_pids:
        with suppress_and_log(psutil.Error):
            leading_arguments = " ".join(psutil.Process(pid).cmdline()[:7])
            if not any(name in leading_arguments for name in _PERSISTENT_HELPER_NAMES):
                targets += _list_process_tree(pid)
    _terminate_processes(targets)
    for pid in child_pids:
        with suppress_and_log(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def _list_child_pids() -> set[int]:
    # This runs after every trial, and psutil would read the status of every process. Orphans go to the main thread.
    with suppress_and_log(OSError), open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as file:
        return set(map(int, file.read().split()))
    import psutil

    return {child.pid for child in psutil.Process().children()}


def _list_process_tree(pid: int) -> list[Process]:
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def _is_alive(process: Process) -> bool:
    import psutil

    with suppress_and_log(psutil.Error):
        return process.is_running() and not _has_exited(process)
    return False


def _has_exited(process: Process) -> bool:
    """A process is a zombie once its main thread has exited, but holds its files and locks until the last one has."""
    import psutil

    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


def _terminate_processes(processes: Iterable[Process]) -> None:
    """Send SIGTERM to `processes`, and SIGKILL to those that are still alive after a timeout."""
    import psutil

    processes = list(processes)
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        for process in filter(_is_alive, processes):
            with suppress_and_log(psutil.Error):
                process.send_signal(signal_number)
        # `psutil.wait_procs` would reap a child, and its `Popen` would lose the return code.
        wait_until(lambda: not any(map(_is_alive, processes)), _SIGNAL_TIMEOUT_SECONDS)
