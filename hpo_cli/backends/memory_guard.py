"""Limits the number of workers under `workers: auto` to what fits in host memory, judging by what trials really use."""

from hpo_cli.backends import host_memory

_RESERVED_FRACTION = 0.1
"""Of the memory that was available at the start. It absorbs what trials allocate between two readings."""
_TRIALS_PER_WORKER_BEFORE_GROWTH = 2


class MemoryGuard:
    """Starts with `max_worker_count` workers, since a trial's needs are unknown until it has run.

    The limit falls when memory is about to run out, and rises again once there has been room for another worker.
    """

    def __init__(self, max_worker_count: int) -> None:
        self.worker_limit = max_worker_count
        self._max_worker_count = max_worker_count
        self._initial_bytes = host_memory.read_available_bytes()
        self._reserved_bytes = _RESERVED_FRACTION * self._initial_bytes
        self._previous_bytes = self._initial_bytes
        self._oom_kill_count = host_memory.read_oom_kill_count()
        self._trial_count = 0
        self._min_available_bytes = self._initial_bytes

    def check_pressure(self, worker_count: int) -> bool:
        """Take a reading with `worker_count` live workers. Return whether one of them must be terminated."""
        available_bytes = host_memory.read_available_bytes()
        recent_growth_bytes = max(0, self._previous_bytes - available_bytes)
        self._previous_bytes = available_bytes
        self._min_available_bytes = min(self._min_available_bytes, available_bytes)
        if worker_count < 2 or available_bytes - min(recent_growth_bytes, self._reserved_bytes) >= self._reserved_bytes:
            return False
        self._lower_limit(worker_count)
        return True

    def check_kill(self, worker_count: int) -> bool:
        """After a trial got SIGKILL, return whether it ran out of memory that it shared with other workers."""
        previous_count = self._oom_kill_count
        oom_kill_count = host_memory.read_oom_kill_count()
        if oom_kill_count <= previous_count:
            return False
        self._oom_kill_count += 1  # The kernel may have killed several trials at once.
        if worker_count > 1:
            self._lower_limit(worker_count)
        return worker_count > 1

    def record_trial_end(self) -> None:
        """Count a finished trial, and allow another worker if recent trials have left room for one."""
        self._trial_count += 1
        if self._trial_count < _TRIALS_PER_WORKER_BEFORE_GROWTH * self.worker_limit:
            return
        bytes_per_worker = (self._initial_bytes - self._min_available_bytes) / self.worker_limit
        if self._min_available_bytes - bytes_per_worker > 2 * self._reserved_bytes:
            self.worker_limit = min(self.worker_limit + 1, self._max_worker_count)
        self._restart_observation()

    def _lower_limit(self, worker_count: int) -> None:
        self.worker_limit = min(self.worker_limit, worker_count - 1)
        self._restart_observation()

    def _restart_observation(self) -> None:
        self._trial_count = 0
        self._min_available_bytes = self._initial_bytes
