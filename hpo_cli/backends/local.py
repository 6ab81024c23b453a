"""Run trials in a pool of long-lived worker processes on the local machine."""

import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

from hpo_cli.backends.base import Backend, BackendConfig
from hpo_cli.backends.memory_guard import MemoryGuard
from hpo_cli.backends.watchdog_client import WatchdogClient, build_module_command
from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.tracking.registry import recover_workspaces
from hpo_cli.worker.errors import TrialError, build_exit_error, read_log_tail
from hpo_cli.worker.job import LOG_NAME, Job, JobMessage, JobOutcome, JobProgress
from hpo_cli.worker.processes import WORKER_ID_VARIABLE, terminate_workers

MAX_LOG_BYTES = 2 << 30
_TRUNCATED_LOG_BYTES = 1 << 20
_IMPORT_GRACE_SECONDS = 60.0
_LIMIT_CHECK_INTERVAL_SECONDS = 0.05
_EXIT_TIMEOUT_SECONDS = 2.0
_MEMORY_WARNING = (
    "The trials do not all fit in memory at once, so fewer run at a time. Those that were preempted run again. "
    "Set resources.workers to choose the number yourself."
)


@dataclass(eq=False)
class _Worker:
    """A worker process and the state of its current job."""

    slot: int
    process: subprocess.Popen[bytes]
    connection: Connection
    worker_id: str
    """A random value of `WORKER_ID_VARIABLE`, by which the worker's descendants are found."""
    job: Job | None = None
    start_time: float = 0.0
    """The monotonic time from which the job's duration counts. It is shifted to exclude pauses."""
    has_imported: bool = False
    """False while the worker starts an interpreter or imports, for which its job has extra time."""
    step: int = 0
    paused_at_seconds: float | None = None
    """The job's duration so far, while it waits for a pruning decision."""

    @property
    def log_path(self) -> str:
        assert self.job
        return os.path.join(self.job.directory, LOG_NAME)


class LocalBackend(Backend):
    """One worker process for each slot, and a watchdog that terminates them if the runner dies."""

    def __init__(self, config: BackendConfig) -> None:
        self._slot_environments = config.slots.build_environments()
        slots = range(len(self._slot_environments))
        self._selector = selectors.DefaultSelector()
        self._worker_by_slot: dict[int, _Worker] = {}
        self._worker_by_trial_id: dict[int, _Worker] = {}
        self._free_slots = list(reversed(slots))
        self._last_limit_check_time = 0.0
        is_automatic = config.resources.workers == "auto" and len(slots) > 1
        self._memory_guard = MemoryGuard(len(slots)) if is_automatic else None
        self._watchdog = WatchdogClient(config.held_descriptors)
        for slot in slots:
            self._spawn_worker(slot)

    def has_free_slot(self) -> bool:
        if self._memory_guard and len(self._worker_by_trial_id) >= self._memory_guard.worker_limit:
            return False
        return bool(self._free_slots)

    def submit(self, job: Job) -> int:
        slot = self._free_slots.pop()
        worker = self._worker_by_slot.get(slot)
        if worker and worker.process.poll() is not None:
            self._terminate_workers([worker])
            worker = None
        worker = worker or self._spawn_worker(slot)
        worker.job = job
        worker.start_time = time.monotonic()
        worker.step = 0
        self._worker_by_trial_id[job.trial_id] = worker
        self._send_message(worker, job)
        return slot

    def send_decision(self, trial_id: int, should_continue: bool) -> None:
        if worker := self._worker_by_trial_id.get(trial_id):
            worker.start_time = time.monotonic() - (worker.paused_at_seconds or 0.0)
            worker.paused_at_seconds = None
            self._send_message(worker, should_continue)

    def poll(self, timeout: float) -> list[JobMessage]:
        messages = []
        for key, _ in self._selector.select(timeout):
            if message := self._receive_message(key.data):
                messages.append(self._apply_memory_guard(message))
        if time.monotonic() - self._last_limit_check_time > _LIMIT_CHECK_INTERVAL_SECONDS:
            self._last_limit_check_time = time.monotonic()
            for worker in list(self._worker_by_trial_id.values()):
                if outcome := self._check_limits(worker):
                    messages.append(outcome)
            if self._memory_guard and self._memory_guard.check_pressure(len(self._worker_by_slot)):
                messages += self._shed_worker()
        return messages

    def cancel(self, *trial_ids: int) -> None:
        busy_workers = self._worker_by_trial_id
        self._terminate_workers([busy_workers[trial_id] for trial_id in trial_ids if trial_id in busy_workers])

    def close(self) -> None:
        self._terminate_workers(list(self._worker_by_slot.values()))
        self._selector.close()
        self._watchdog.close()

    def _spawn_worker(self, slot: int) -> _Worker:
        worker_id = os.urandom(8).hex()
        environment = {
            **os.environ,
            **self._slot_environments[slot],
            WORKER_ID_VARIABLE: worker_id,
            "PYTHONUNBUFFERED": "1",
            "PATH": _build_executable_search_path(),
        }
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            process = subprocess.Popen(
                [*build_module_command("worker"), str(child_socket.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,
            )
        self._watchdog.add_worker(process.pid, worker_id)
        worker = _Worker(slot, process, Connection(parent_socket.detach()), worker_id)
        self._worker_by_slot[slot] = worker
        self._selector.register(worker.connection, selectors.EVENT_READ, worker)
        return worker

    def _send_message(self, worker: _Worker, message: Job | bool) -> None:
        with suppress_and_log(ConnectionError):  # The next `poll` detects and reports a dead worker.
            worker.connection.send(message)

    def _receive_message(self, worker: _Worker) -> JobMessage | None:
        """Read one message from `worker`. If it has died, return its job's failure, or None if it was idle."""
        try:
            message: JobMessage = worker.connection.recv()
        except EOFError, OSError:
            if worker.job is None:
                self._terminate_workers([worker])
                return None
            with suppress_and_log(subprocess.TimeoutExpired):
                worker.process.wait(_EXIT_TIMEOUT_SECONDS)
            return self._abort_job(worker, build_exit_error(worker.process.returncode or 0, worker.log_path))
        assert worker.job
        if isinstance(message, JobProgress) and message.is_waiting_for_files:
            worker.start_time = time.monotonic() - message.seconds
            return message
        if isinstance(message, JobOutcome):
            self._release_slot(worker)
            return message
        worker.has_imported = not message.is_importing
        worker.start_time = time.monotonic() - message.seconds
        if message.reports:
            worker.step = message.reports[-1].rows[-1][0]
            worker.paused_at_seconds = message.seconds if message.awaits_decision else None
        return message

    def _apply_memory_guard(self, message: JobMessage) -> JobMessage:
        """Return `message`, or a lost outcome if its trial was killed because other workers had taken the memory."""
        if not (self._memory_guard and isinstance(message, JobOutcome)):
            return message
        if message.signal_number == signal.SIGKILL and self._memory_guard.check_kill(len(self._worker_by_slot)):
            if not all(worker.job for worker in self._worker_by_slot.values()):
                self._shed_worker()
            return JobOutcome(message.trial_id, "lost", warnings=[_MEMORY_WARNING])
        self._memory_guard.record_trial_end()
        return message

    def _shed_worker(self) -> list[JobOutcome]:
        """Free the memory of an idle worker, or else of the one with the newest job, which is then lost."""
        worker = max(self._worker_by_slot.values(), key=lambda worker: (worker.job is None, worker.start_time))
        outcomes = [JobOutcome(worker.job.trial_id, "lost", warnings=[_MEMORY_WARNING])] if worker.job else []
        self._terminate_workers([worker], exit_timeout=0)
        self._free_slots.sort(key=self._worker_by_slot.__contains__)  # The next job goes to a live worker.
        return outcomes

    def _check_limits(self, worker: _Worker) -> JobOutcome | None:
        """Abort the job of `worker` if it exceeds its timeout or the log size limit.

        The parent enforces both, because a hung worker cannot.
        """
        assert worker.job
        elapsed_seconds = time.monotonic() - worker.start_time
        if elapsed_seconds < _LIMIT_CHECK_INTERVAL_SECONDS or worker.paused_at_seconds is not None:
            return None
        log_path = worker.log_path
        timeout = worker.job.spec.timeout
        grace_seconds = 0 if worker.has_imported else _IMPORT_GRACE_SECONDS
        if timeout and elapsed_seconds > timeout + grace_seconds and not worker.connection.poll():
            error = TrialError(f"timeout: still running after {timeout:g} s", read_log_tail(log_path))
            outcome = self._abort_job(worker, error)
            outcome.has_timed_out = True
            return outcome
        with suppress_and_log(OSError):
            if os.path.getsize(log_path) > MAX_LOG_BYTES:
                error = TrialError(f"printed over {MAX_LOG_BYTES >> 30} GiB", read_log_tail(log_path))
                outcome = self._abort_job(worker, error)
                with suppress_and_log(OSError):
                    os.truncate(log_path, _TRUNCATED_LOG_BYTES)
                return outcome
        return None

    def _abort_job(self, worker: _Worker, error: TrialError) -> JobOutcome:
        """Terminate `worker`, and return the outcome of its job as failed with `error`."""
        assert worker.job
        trial_id = worker.job.trial_id
        elapsed_seconds = time.monotonic() - worker.start_time
        self._terminate_workers([worker])
        return JobOutcome(
            trial_id,
            "failed",
            steps=worker.step,
            seconds=elapsed_seconds,
            error=str(error),
            detail=error.detail,
            phase="run" if worker.has_imported else "setup",
            signal_number=error.signal_number,
        )

    def _release_slot(self, worker: _Worker) -> None:
        assert worker.job
        del self._worker_by_trial_id[worker.job.trial_id]
        self._free_slots.append(worker.slot)
        worker.job = None
        worker.paused_at_seconds = None

    def _terminate_workers(self, workers: list[_Worker], exit_timeout: float = _EXIT_TIMEOUT_SECONDS) -> None:
        """Terminate `workers` and their descendants, and free their slots.

        Closing its connection first makes a worker interrupt its trial as Ctrl-C would, and then exit.
        It has `exit_timeout` seconds for that.
        """
        if not workers:
            return
        for worker in workers:
            self._selector.unregister(worker.connection)
            worker.connection.close()
        deadline = time.monotonic() + exit_timeout
        for worker in workers:
            with suppress_and_log(subprocess.TimeoutExpired):
                worker.process.wait(max(0.0, deadline - time.monotonic()))
        terminate_workers({worker.worker_id for worker in workers}, {worker.process.pid for worker in workers})
        if any(worker.job for worker in workers):
            recover_workspaces()
        for worker in workers:
            worker.process.poll()  # Reap the process.
            self._watchdog.remove_worker(worker.process.pid)
            del self._worker_by_slot[worker.slot]
            if worker.job:
                self._release_slot(worker)


def _build_executable_search_path() -> str:
    """Return a worker's PATH: the user's, followed by the directory of hpo's interpreter.

    The trial may share hpo's virtual environment, unless pipx or uv created that for hpo alone.
    """
    user_path = os.environ.get("PATH", os.defpath)
    tool_marker_files = ("pipx_metadata.json", "uv-receipt.toml")
    if any(os.path.exists(os.path.join(sys.prefix, name)) for name in tool_marker_files):
        return user_path
    return os.pathsep.join([user_path, os.path.dirname(sys.executable)])
