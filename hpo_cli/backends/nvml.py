"""Query NVIDIA's driver through NVML. This changes no setting, and creates no CUDA context."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml

from hpo_cli.backends.packing.readings import GpuReading

_DEFAULT_MPS_PIPE_DIRECTORY = "/tmp/nvidia-mps"


class DriverError(Exception):
    """NVML could not be queried. `is_installed` is false if the machine has no NVIDIA driver."""

    def __init__(self, message: str, is_installed: bool) -> None:
        super().__init__(message)
        self.is_installed = is_installed


@dataclass(frozen=True)
class NvidiaGpu:
    """A physical GPU or a MIG instance."""

    uuid: str
    name: str
    handle: Any
    is_exclusive: bool = False
    """Whether its compute mode admits only one process."""
    mig_instances: tuple[NvidiaGpu, ...] = ()

    def read_state(self) -> GpuReading | None:
        """Return the current memory and utilization, or None if the driver does not report the memory."""
        memory = _query_optional(pynvml.nvmlDeviceGetMemoryInfo, self.handle)
        if memory is None:
            return None
        rates = _query_optional(pynvml.nvmlDeviceGetUtilizationRates, self.handle)
        utilization = None if rates is None else rates.gpu / 100
        has_mps = is_mps_running()  # Its server is then the one process that an exclusive GPU admits.
        is_shareable = has_mps or not self.is_exclusive
        return GpuReading(self.uuid, self.name, memory.total, memory.free, utilization, has_mps, is_shareable)

    def read_bytes_by_pid(self) -> dict[int, int]:
        """Return the memory of each compute process. In a container, the pids may be those of the host."""
        bytes_by_pid = {}
        for query in (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetMPSComputeRunningProcesses):
            for process in _query_optional(query, self.handle) or ():
                bytes_by_pid[process.pid] = process.usedGpuMemory or 0
        return bytes_by_pid


def list_nvidia_gpus() -> list[NvidiaGpu]:
    """Return the physical GPUs that this process can open, in PCI order. Raises DriverError if NVML fails."""
    try:
        pynvml.nvmlInit()
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError_NoPermission):  # CUDA does not count such a GPU either.
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                gpus.append(_describe_gpu(handle, _list_mig_instances(handle)))
        return gpus
    except pynvml.NVMLError as error:
        is_missing = isinstance(error, pynvml.NVMLError_LibraryNotFound | pynvml.NVMLError_DriverNotLoaded)
        raise DriverError(str(error), is_installed=not is_missing) from None


def is_mps_running() -> bool:
    """Return whether the control daemon of NVIDIA's Multi-Process Service is running. CUDA then uses it."""
    pipe_directory = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", _DEFAULT_MPS_PIPE_DIRECTORY)
    return os.path.exists(os.path.join(pipe_directory, "control"))


def _list_mig_instances(handle: Any) -> tuple[NvidiaGpu, ...]:
    max_count = _query_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0
    handles = [_query_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index) for index in range(max_count)]
    return tuple(_describe_gpu(mig_handle) for mig_handle in handles if mig_handle is not None)


def _describe_gpu(handle: Any, mig_instances: tuple[NvidiaGpu, ...] = ()) -> NvidiaGpu:
    compute_mode = _query_optional(pynvml.nvmlDeviceGetComputeMode, handle)
    is_exclusive = compute_mode not in (None, pynvml.NVML_COMPUTEMODE_DEFAULT)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    return NvidiaGpu(uuid, pynvml.nvmlDeviceGetName(handle), handle, is_exclusive, mig_instances)


def _query_optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """Return the result of `query`, or None if the device, the driver or the user's permissions do not allow it."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
