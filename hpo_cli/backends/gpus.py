"""Discover the GPUs that this process may use, and restrict a worker to some of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from hpo_cli.backends import nvml

CUDA_VARIABLE = "CUDA_VISIBLE_DEVICES"
_HIP_VARIABLE = "HIP_VISIBLE_DEVICES"
_ROCR_VARIABLE = "ROCR_VISIBLE_DEVICES"
_AMD_DRIVER_PATH = "/dev/kfd"


@dataclass(frozen=True)
class VisibleGpus:
    """The GPUs that this process may use. Each MIG instance counts as one."""

    device_ids: Sequence[str] = ()
    """The ids for `build_gpu_environment`."""
    is_monitored: bool = False
    """Whether NVML reports the state of all of them."""
    exclusive_reason: str | None = "hpo cannot measure the GPUs' memory"
    """Why trials cannot be packed on them, as a clause of a message."""
    warning: str | None = None
    """A message for the user if the driver could not be queried."""


def find_visible_gpus() -> VisibleGpus:
    """Combine the driver's list of GPUs with the environment variables that restrict it."""
    if os.environ.get(_HIP_VARIABLE):
        return VisibleGpus(_parse_device_variable(_HIP_VARIABLE))
    try:
        gpus = nvml.list_nvidia_gpus()
    except nvml.DriverError as error:
        return _find_gpus_without_driver(error)
    if CUDA_VARIABLE in os.environ:
        listed_ids = _parse_device_variable(CUDA_VARIABLE)
        device_ids = list(takewhile(lambda entry: not entry.isdecimal() or int(entry) < len(gpus), listed_ids))
    else:
        device_ids = [str(index) for index in range(len(gpus))]
    if any(gpu.mig_instances for gpu in gpus):  # CUDA's indices then no longer address every device.
        device_ids = [uuid for device_id in device_ids for uuid in _resolve_uuids(device_id, gpus)]

    devices = [find_nvidia_gpu(device_id, gpus) for device_id in device_ids]
    readings = [device and device.read_state() for device in devices]
    if not all(readings):
        return VisibleGpus(device_ids)
    is_shareable = all(reading.is_shareable for reading in readings if reading)
    return VisibleGpus(device_ids, True, None if is_shareable else "a GPU's compute mode admits only one process")


def find_nvidia_gpu(device_id: str, gpus: Sequence[nvml.NvidiaGpu]) -> nvml.NvidiaGpu | None:
    """Return the one of `gpus`, or of their MIG instances, whose index or UUID prefix is `device_id`."""
    if device_id.isdecimal():
        return gpus[int(device_id)] if int(device_id) < len(gpus) else None
    devices = (device for gpu in gpus for device in (gpu, *gpu.mig_instances))
    return next((device for device in devices if device.uuid.startswith(device_id)), None)


def build_gpu_environment(device_ids: str) -> dict[str, str]:
    """Return the environment variables that restrict a process to the comma-separated `device_ids`."""
    if _HIP_VARIABLE in os.environ or os.path.exists(_AMD_DRIVER_PATH):
        # HIP treats an empty list as all devices.
        return dict.fromkeys((CUDA_VARIABLE, _HIP_VARIABLE), device_ids or "-1")
    return {CUDA_VARIABLE: device_ids}


def _find_gpus_without_driver(error: nvml.DriverError) -> VisibleGpus:
    problem = f"NVIDIA's driver could not be queried ({error})"
    if CUDA_VARIABLE in os.environ:
        device_ids = _parse_device_variable(CUDA_VARIABLE)
        warning = f"{problem}, so the GPUs are those in {CUDA_VARIABLE}." if device_ids else None
        return VisibleGpus(device_ids, warning=warning)
    if rocr_ids := _parse_device_variable(_ROCR_VARIABLE):  # HIP renumbers the devices that ROCr exposes from 0.
        return VisibleGpus([str(index) for index in range(len(rocr_ids))])
    warning = f"{problem}, so no GPU is assigned to trials; list the GPUs in {CUDA_VARIABLE}."
    return VisibleGpus(warning=warning if error.is_installed else None)


def _parse_device_variable(variable: str) -> list[str]:
    """Return the device ids in the environment `variable` before the first invalid one, as CUDA does."""
    entries = (entry.strip() for entry in os.environ.get(variable, "").split(","))
    return list(takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries))


def _resolve_uuids(device_id: str, gpus: Sequence[nvml.NvidiaGpu]) -> list[str]:
    """Return the UUIDs of the MIG instances of `device_id`, or its own UUID if it has none."""
    gpu = find_nvidia_gpu(device_id, gpus)
    return [device.uuid for device in gpu.mig_instances or [gpu]] if gpu else [device_id]
