"""The interface through which `PackedBackend` controls individual slots, and its implementation on one machine."""

import os
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace

from hpo_cli.backends.base import Backend, BackendConfig
from hpo_cli.backends.gpus import CUDA_VARIABLE
from hpo_cli.backends.local import LocalBackend
from hpo_cli.backends.packing.monitor import SlotMonitor
from hpo_cli.backends.packing.readings import SlotReading
from hpo_cli.backends.slots import count_usable_cores
from hpo_cli.worker.job import Job


class SlotPool(Backend):
    """A backend whose slots have one GPU each, and can be addressed and measured."""

    @abstractmethod
    def get_free_slots(self) -> Collection[int]: ...

    @abstractmethod
    def submit_to_slot(self, job: Job, slot: int) -> None:
        """Start `job` in the free `slot`."""

    @abstractmethod
    def get_readings(self) -> Mapping[int, SlotReading]:
        """Return the latest reading of each slot that has one, without blocking."""

    @abstractmethod
    def set_timeout(self, trial_id: int, timeout: float) -> None:
        """Change the timeout of `trial_id`, if it is running."""

    @abstractmethod
    def release_idle_memory(self, slots: Collection[int]) -> None:
        """Terminate the idle workers among `slots`, which frees their GPU memory. They restart on demand."""


class LocalSlotPool(LocalBackend, SlotPool):
    """The workers on this machine. On a cluster, the scheduler has already chosen their GPU in the environment."""

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        device_ids = config.slots.gpus or [os.environ.get(CUDA_VARIABLE, "0")]
        self._monitor = SlotMonitor(
            device_ids[: config.slots.worker_count], self._get_worker_pids, count_usable_cores()
        )

    def get_free_slots(self) -> Collection[int]:
        return self._free_slots

    def submit_to_slot(self, job: Job, slot: int) -> None:
        self._free_slots.remove(slot)
        self._free_slots.append(slot)  # `submit` takes the last one.
        self.submit(job)

    def get_readings(self) -> Mapping[int, SlotReading]:
        return self._monitor.readings

    def set_timeout(self, trial_id: int, timeout: float) -> None:
        worker = self._worker_by_trial_id.get(trial_id)
        if worker and worker.job:
            worker.job = replace(worker.job, spec=replace(worker.job.spec, timeout=timeout))

    def release_idle_memory(self, slots: Collection[int]) -> None:
        workers = self._worker_by_slot.values()
        self._terminate_workers([worker for worker in workers if worker.slot in slots and not worker.job])

    def close(self) -> None:
        self._monitor.close()
        super().close()

    def _get_worker_pids(self) -> dict[int, int]:
        workers = self._worker_by_slot.copy()  # This runs on the monitor's thread, and copying a dict is atomic.
        return {slot: worker.process.pid for slot, worker in workers.items()}
