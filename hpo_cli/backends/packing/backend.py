"""Run jobs on shared GPUs as the packing policy decides, and keep sharing from changing their results."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from hpo_cli.backends.base import Backend
from hpo_cli.backends.packing.policy import PackingPolicy
from hpo_cli.backends.packing.pool import SlotPool
from hpo_cli.core.gpu_usage import GpuUsage
from hpo_cli.runtime.gpu_memory import EXHAUSTION_MARKER_NAME, QUERY_MARKER_NAME
from hpo_cli.runtime.patches import SHARED_GPU_VARIABLE
from hpo_cli.worker.errors import read_log_tail
from hpo_cli.worker.job import LOG_NAME, Job, JobMessage, JobOutcome

_ON_DEMAND_ALLOCATION_VARIABLES = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
"""Without these, JAX and TensorFlow reserve most of a GPU's memory at start-up."""
_OUT_OF_MEMORY_PATTERN = re.compile(r"CUDA out of memory|OutOfMemoryError|RESOURCE_EXHAUSTED|ResourceExhausted")
_POSSIBLE_EXHAUSTION_PATTERN = re.compile(
    r"(?i)memory|alloc|\boom\b|exhausted|cuda.?error|cublas|cudnn|cusolver|cufft|cusparse|nccl|unable to find an engine"
    r"|SIGKILL|killed|bus error|address already in use"
)
"""Libraries report a failed allocation in many ways. A false match costs only one more attempt."""
_MISPLACEMENT_WARNING = (
    "a trial used another GPU than the one assigned to it, so trials are not packed; do not set CUDA_VISIBLE_DEVICES "
    "in the trial, and if the GPUs differ, set CUDA_DEVICE_ORDER=PCI_BUS_ID for hpo"
)
_FREE_MEMORY_WARNING = (
    "the script adapts to its GPU's free memory, so trials are not packed; if its result does not depend on that, set "
    "resources.gpus_per_trial to a fraction"
)


class PackedBackend(Backend):
    """Starts each job in the slot of `pool` that `policy` chooses, once its GPU has memory for it.

    A job that may have failed because of others is reported as lost, and its next attempt has a GPU to itself.
    `shares_gpus` is whether a GPU has several slots. On a cluster, `policy` learns that only as their workers start.
    """

    def __init__(self, pool: SlotPool, policy: PackingPolicy, shares_gpus: bool = True) -> None:
        self._shares_gpus = shares_gpus
        self._pool = pool
        self._policy = policy
        self._jobs: dict[int, Job] = {}
        """The waiting and running jobs, by trial id."""
        self._update_policy()

    def has_free_slot(self) -> bool:
        return self._pool.has_free_slot() and self._policy.can_place_trial(self._pool.get_free_slots())

    def submit(self, job: Job) -> int:
        self._jobs[job.trial_id] = job
        placement = self._policy.place_trial(job.trial_id, job.params, self._pool.get_free_slots())
        self._policy.advance_clock(self.get_time())
        self._start_waiting_jobs()
        return placement.slot

    def poll(self, timeout: float) -> list[JobMessage]:
        self._start_waiting_jobs()
        messages = self._pool.poll(timeout)
        self._update_policy()
        for trial_id, allowance_seconds in self._policy.get_timeout_allowances().items():
            if trial_timeout := self._jobs[trial_id].spec.timeout:
                self._pool.set_timeout(trial_id, round(trial_timeout + allowance_seconds, 3))
        return [self._handle_message(message) for message in messages]

    def send_decision(self, trial_id: int, should_continue: bool) -> None:
        self._pool.send_decision(trial_id, should_continue)

    def cancel(self, *trial_ids: int) -> None:
        self._pool.cancel(*trial_ids)
        self._policy.advance_clock(self.get_time())
        for trial_id in self._jobs.keys() & trial_ids:
            del self._jobs[trial_id]
            self._policy.remove_trial(trial_id)

    def close(self) -> None:
        self._pool.close()

    def get_time(self) -> float:
        return self._pool.get_time()

    def get_gpu_usage(self) -> Sequence[GpuUsage]:
        return self._policy.summarize_usage()

    def _update_policy(self) -> None:
        self._policy.record_readings(self._pool.get_readings(), self.get_time())

    def _start_waiting_jobs(self) -> None:
        for placement in self._policy.start_trials():
            job = self._jobs[placement.trial_id]
            if placement.is_exclusive:
                self._pool.release_idle_memory(self._policy.get_sibling_slots(job.trial_id))
            elif self._shares_gpus:
                job = _enable_on_demand_allocation(job)
            if self._shares_gpus:
                job = replace(job, spec=replace(job.spec, env=job.spec.env | {SHARED_GPU_VARIABLE: "1"}))
            self._pool.submit_to_slot(job, placement.slot)

    def _handle_message(self, message: JobMessage) -> JobMessage:
        """Pass `message` to the policy, and return what the runner should receive."""
        if not isinstance(message, JobOutcome):
            if message.reports:
                self._policy.record_report(message.trial_id, message.reports[-1].rows[-1][0])
            return message

        job = self._jobs.pop(message.trial_id)
        has_memory_contention = self._policy.has_memory_contention(job.trial_id)
        placement = self._policy.remove_trial(job.trial_id, message.steps if message.status == "completed" else None)
        if placement.is_exclusive:  # Its framework may have reserved the whole GPU.
            self._pool.release_idle_memory([placement.slot])
        if self._policy.has_misplaced_trials:
            message = replace(message, warnings=[*message.warnings, _MISPLACEMENT_WARNING])
        has_queried = _pop_marker(job, QUERY_MARKER_NAME) and self._policy.is_adaptive
        has_exhausted = _pop_marker(job, EXHAUSTION_MARKER_NAME) and message.status != "failed"
        if self._policy.is_adaptive and (has_queried or (has_exhausted and not placement.has_shared)):
            self._policy.depends_on_free_memory = True
            message = replace(message, warnings=[*message.warnings, _FREE_MEMORY_WARNING])
        if placement.has_shared and (has_queried or has_exhausted):
            self._policy.require_exclusive_gpu(job.trial_id)
            return replace(message, status="lost", is_void=True)
        if has_memory_contention and _may_be_caused_by_sharing(message, job, placement.has_shared):
            self._policy.require_exclusive_gpu(job.trial_id)
            return replace(message, status="lost")
        return message


def _pop_marker(job: Job, name: str) -> bool:
    """Delete the runtime's marker file `name` of `job`, and return whether there was one."""
    try:
        os.unlink(os.path.join(job.directory, name))
    except OSError:
        return False
    return True


def _may_be_caused_by_sharing(outcome: JobOutcome, job: Job, has_shared: bool) -> bool:
    """Return whether `outcome` might differ on an empty GPU. `has_shared` is whether other trials ran beside `job`."""
    if outcome.status == "failed":
        if outcome.has_timed_out:  # A small trial can get less than an equal share of the time.
            return has_shared
        return bool(_POSSIBLE_EXHAUSTION_PATTERN.search(f"{outcome.error}\n{outcome.detail}"))
    # A script may catch the error, and report a penalty or continue with a smaller batch.
    log_tail = read_log_tail(os.path.join(job.directory, LOG_NAME)) if has_shared else None
    return bool(log_tail and _OUT_OF_MEMORY_PATTERN.search(log_tail))


def _enable_on_demand_allocation(job: Job) -> Job:
    """Return `job` with `_ON_DEMAND_ALLOCATION_VARIABLES`, except those that the user has set."""
    variables = {name: value for name, value in _ON_DEMAND_ALLOCATION_VARIABLES.items() if name not in os.environ}
    return replace(job, spec=replace(job.spec, env=variables | job.spec.env))
