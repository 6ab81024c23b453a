"""Run trials serially in the runner's process, with access to its terminal, so that a debugger works."""

import bdb
import os
from collections.abc import Generator

from hpo_cli.backends.base import Backend, BackendConfig
from hpo_cli.backends.gpu_requirements import GpuRequirements
from hpo_cli.backends.slots import SlotAllocation, count_usable_cores
from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.manifest.schema import ResourcesConfig
from hpo_cli.worker.execute import JobRunner
from hpo_cli.worker.job import Job, JobMessage, JobOutcome


class InlineBackend(Backend):
    """A single slot whose job is a generator, which each `poll` advances to its next message."""

    is_in_process = True

    @staticmethod
    def plan_slots(
        resources: ResourcesConfig, max_auto_workers: int, max_workers: int, requirements: GpuRequirements
    ) -> SlotAllocation:
        return SlotAllocation(1, count_usable_cores())

    def __init__(self, config: BackendConfig) -> None:
        self._job_runner = JobRunner(is_inline=True, propagated_errors=(KeyboardInterrupt, bdb.BdbQuit))
        self._running_job: Generator[JobMessage, bool | None] | None = None
        self._running_trial_id: int | None = None
        self._pending_decision: bool | None = None
        self._original_directory = os.getcwd()

    def has_free_slot(self) -> bool:
        return self._running_job is None

    def submit(self, job: Job) -> int:
        self._running_job = self._job_runner.run_job(job)
        self._running_trial_id = job.trial_id
        self._pending_decision = None
        return 0

    def poll(self, timeout: float) -> list[JobMessage]:
        if self._running_job is None:  # A stop signal arrived before the next job was submitted.
            return []
        message = self._running_job.send(self._pending_decision)
        self._pending_decision = None
        if isinstance(message, JobOutcome):
            self._close_job()
        return [message]

    def send_decision(self, trial_id: int, should_continue: bool) -> None:
        self._pending_decision = should_continue

    def cancel(self, *trial_ids: int) -> None:
        if self._running_trial_id in trial_ids:
            self._close_job()

    def close(self) -> None:
        self._close_job()
        self._job_runner.close()
        with suppress_and_log(OSError):
            os.chdir(self._original_directory)

    def _close_job(self) -> None:
        if self._running_job:
            self._running_job.close()
        self._running_job = None
