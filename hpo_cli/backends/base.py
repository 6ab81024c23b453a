"""The interface between the runner and a backend."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from hpo_cli.backends.gpu_requirements import GpuRequirements
from hpo_cli.backends.slots import SlotAllocation, plan_local_slots
from hpo_cli.core.gpu_usage import GpuUsage
from hpo_cli.manifest.schema import ResourcesConfig
from hpo_cli.worker.job import Job, JobMessage


@dataclass(frozen=True)
class BackendConfig:
    """The arguments with which a backend is started."""

    resources: ResourcesConfig
    slots: SlotAllocation
    shared_paths: Sequence[str] = ()
    """Paths that must exist on every worker's node."""
    held_descriptors: Sequence[int] = ()
    """File descriptors, such as the run's lock, to keep open until the last local process has exited."""


class Backend(ABC):
    """A fixed number of worker slots, each of which runs one job at a time."""

    is_in_process = False
    """Whether trials run in the runner's process and use its terminal."""

    @abstractmethod
    def __init__(self, config: BackendConfig) -> None: ...

    @staticmethod
    def plan_slots(
        resources: ResourcesConfig, max_auto_workers: int, max_workers: int, requirements: GpuRequirements
    ) -> SlotAllocation:
        """Decide the number of workers and their resources, before the backend is started.

        Args:
            resources: The manifest's `resources` section.
            max_auto_workers: The limit for `workers: auto`.
            max_workers: The limit for an explicit worker count; more could never be busy at once.
            requirements: What `gpus_per_trial: auto` must respect.
        """
        return plan_local_slots(resources, max_auto_workers, max_workers, requirements)

    @abstractmethod
    def has_free_slot(self) -> bool:
        """Return whether a job can be submitted now."""

    @abstractmethod
    def submit(self, job: Job) -> int:
        """Start `job` in a free slot, and return the index of that slot."""

    @abstractmethod
    def poll(self, timeout: float) -> list[JobMessage]:
        """Wait up to `timeout` seconds for messages. Each job's last message is a `JobOutcome`."""

    @abstractmethod
    def send_decision(self, trial_id: int, should_continue: bool) -> None:
        """Send the pruning decision to a trial whose progress message awaits one."""

    @abstractmethod
    def cancel(self, *trial_ids: int) -> None:
        """Terminate the running jobs among `trial_ids` and their subprocesses, without an outcome."""

    @abstractmethod
    def close(self) -> None:
        """Terminate every process that the backend started."""

    def get_gpu_usage(self) -> Sequence[GpuUsage]:
        """Return the usage of each GPU that is monitored."""
        return ()

    def get_time(self) -> float:
        """Return monotonic seconds. A simulated backend overrides this with its virtual clock."""
        return time.monotonic()
