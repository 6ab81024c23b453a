"""Measure the GPU memory, host memory and cores that the workers on this machine use."""

import contextlib
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import psutil

from hpo_cli.backends import host_memory, nvml
from hpo_cli.backends.gpus import find_nvidia_gpu
from hpo_cli.backends.packing.readings import GpuReading, HostReading, SlotReading

_MIN_INTERVAL_SECONDS = 0.2
_MAX_DUTY_CYCLE = 0.15
"""The fraction of one core's time that measuring may take."""
_HOST_INTERVAL_SECONDS = 1.0
"""The interval for host memory, which is slow to read, and for CPU time, which is coarse."""


@dataclass(frozen=True)
class _HostUsage:
    """The host resources of one worker's process tree at `time`."""

    time: float
    cpu_seconds: float
    used_cores: float
    memory_bytes: int


class SlotMonitor:
    """Refreshes `readings` on a thread, since an NVML call blocks while any process creates a CUDA context.

    Args:
        device_ids: The GPU of each slot.
        get_worker_pids: Returns the pid of each slot's worker, by slot. It is called from the thread.
        core_count: The number of cores that the workers may use.
    """

    def __init__(
        self, device_ids: Sequence[str], get_worker_pids: Callable[[], Mapping[int, int]], core_count: float
    ) -> None:
        self._device_ids = device_ids
        self._get_worker_pids = get_worker_pids
        self._core_count = core_count
        try:
            physical_gpus = nvml.list_nvidia_gpus()
        except nvml.DriverError:
            physical_gpus = []
        self._all_gpus = [instance for gpu in physical_gpus for instance in gpu.mig_instances or [gpu]]
        self._gpu_by_id = {device_id: find_nvidia_gpu(device_id, physical_gpus) for device_id in device_ids}
        self._host_usage_by_pid: dict[int, _HostUsage] = {}
        self.readings: dict[int, SlotReading] = {}
        """The latest reading of each slot."""
        self._refresh_readings()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._refresh_until_stopped, name="hpo-gpu-monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop_event.set()

    def _refresh_until_stopped(self) -> None:
        interval_seconds = _MIN_INTERVAL_SECONDS
        while not self._stop_event.wait(interval_seconds):
            start_cpu_seconds = time.thread_time()
            self._refresh_readings()
            interval_seconds = max(_MIN_INTERVAL_SECONDS, (time.thread_time() - start_cpu_seconds) / _MAX_DUTY_CYCLE)

    def _refresh_readings(self) -> None:
        now = time.monotonic()
        worker_pids = self._get_worker_pids()
        trees = _list_process_trees(list(worker_pids.values()))
        self._host_usage_by_pid = {pid: self._measure_host_usage(pid, tree, now) for pid, tree in trees.items()}
        host = HostReading(socket.gethostname(), self._core_count, host_memory.read_available_bytes())
        state_by_id = {device_id: gpu and gpu.read_state() for device_id, gpu in self._gpu_by_id.items()}
        processes_by_uuid = {gpu.uuid: gpu.read_bytes_by_pid() for gpu in self._all_gpus}

        readings = {}
        for slot, device_id in enumerate(self._device_ids):
            state = state_by_id[device_id] or self._get_fallback_state(slot, f"{host.name}/{device_id}")
            worker_pid = worker_pids.get(slot, 0)
            bytes_by_uuid = {
                uuid: sum(bytes_by_pid.get(pid, 0) for pid in trees.get(worker_pid, ()))
                for uuid, bytes_by_pid in processes_by_uuid.items()
            }
            gpu_bytes = bytes_by_uuid.pop(state.uuid, 0)
            is_on_other_gpu = state.is_shareable and any(bytes_by_uuid.values())
            usage = self._host_usage_by_pid.get(worker_pid, _HostUsage(now, 0.0, 0.0, 0))
            label = f"GPU {device_id}" if device_id.isdecimal() else device_id[:12]
            readings[slot] = SlotReading(
                now, label, state, host, gpu_bytes, usage.memory_bytes, usage.used_cores, is_on_other_gpu
            )
        self.readings = readings

    def _get_fallback_state(self, slot: int, unique_name: str) -> GpuReading:
        """Return a state for the GPU of `slot` when the driver reports none. No further trial joins it."""
        if previous_reading := self.readings.get(slot):
            return replace(previous_reading.gpu, is_shareable=False)
        return GpuReading(unique_name, "unknown", 0, 0, None, is_shareable=False)

    def _measure_host_usage(self, worker_pid: int, tree_pids: Sequence[int], now: float) -> _HostUsage:
        previous = self._host_usage_by_pid.get(worker_pid)
        if previous and now - previous.time < _HOST_INTERVAL_SECONDS:
            return previous
        cpu_seconds = 0.0
        for pid in tree_pids:
            with contextlib.suppress(psutil.Error):
                times = psutil.Process(pid).cpu_times()
                cpu_seconds += times.user + times.system + times.children_user + times.children_system
        used_cores = max(0.0, cpu_seconds - previous.cpu_seconds) / (now - previous.time) if previous else 0.0
        return _HostUsage(now, cpu_seconds, used_cores, host_memory.measure_tree_bytes(worker_pid))


def _list_process_trees(root_pids: Sequence[int]) -> dict[int, list[int]]:
    """Return each of `root_pids` with its descendants, from one scan of the process table."""
    children_by_pid = defaultdict(list)
    for pid in psutil.pids() if root_pids else ():
        with contextlib.suppress(psutil.Error):
            children_by_pid[psutil.Process(pid).ppid()].append(pid)
    trees = {pid: [pid] for pid in root_pids}
    for tree in trees.values():
        for pid in tree:  # The list grows during the loop.
            tree += children_by_pid.pop(pid, [])
    return trees
