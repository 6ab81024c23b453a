"""The measurements from which the packing policy decides. They are plain data, so they can come from another node."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuReading:
    """The state of one GPU or MIG instance, including other users' processes."""

    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    utilization: float | None
    """The fraction of the recent time in which any kernel ran, or None if the driver does not report it."""
    has_mps: bool = False
    """Whether kernels of different processes run concurrently, instead of in time slices."""
    is_shareable: bool = True
    """False if its compute mode admits only one process, or if it cannot be measured."""

    @property
    def used_bytes(self) -> int:
        return self.total_bytes - self.free_bytes


@dataclass(frozen=True)
class HostReading:
    """The resources of one machine that hpo may use."""

    name: str
    core_count: float
    available_bytes: int


@dataclass(frozen=True)
class SlotReading:
    """The resource usage of one worker and its descendants."""

    time: float
    """When it was measured, on the clock of `host`. It only distinguishes a new reading from a repeated one."""
    label: str
    """The GPU's name in messages, such as `GPU 0`."""
    gpu: GpuReading
    host: HostReading
    gpu_bytes: int = 0
    """This stays 0 if the driver reports pids of another namespace, as it may in a container."""
    host_bytes: int = 0
    used_cores: float = 0.0
    is_on_other_gpu: bool = False
    """Whether it has memory on a GPU other than `gpu`, which is the one assigned to it."""
