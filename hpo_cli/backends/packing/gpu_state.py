"""The trials on one GPU, and what has been measured of them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from hpo_cli.backends.packing.concurrency import ConcurrencyController
from hpo_cli.backends.packing.readings import GpuReading, HostReading, SlotReading
from hpo_cli.core.gpu_usage import GpuUsage

_ACTIVE_UTILIZATION = 0.05
_WARM_UP_SECONDS = 20.0
"""A trial that has not reported is assumed to have reached its steady state after this long on the GPU."""


class _Mark(NamedTuple):
    """A point in a trial's progress, between two of which its throughput is measured."""

    time: float
    trial_seconds: float
    """The integral, up to `time`, of the number of trials on the GPU."""
    step: int


@dataclass(eq=False)
class Placement:
    """One attempt of a trial in a slot. It waits there until the GPU has memory for it."""

    trial_id: int
    params: dict[str, Any]
    slot: int
    predicted_bytes: int
    is_exclusive: bool
    """Whether it must have the GPU to itself."""
    is_cold_start: bool
    """Whether it is the first trial of its slot, whose start-up is not representative."""

    active_since: float | None = None
    """When it was first seen to use the GPU."""
    is_warmed_up: bool = False
    """Whether its memory and its load are known."""
    has_shared: bool = False
    initial_allowance_seconds: float = 0.0
    reading_count: int = 0
    gpu_bytes: int = 0
    peak_bytes: int = 0

    start: _Mark | None = None
    last_report: _Mark | None = None
    interval_count: int = 0


class GpuState:
    """One GPU, with the `readings` of its slots."""

    def __init__(self, readings: dict[int, SlotReading], now: float) -> None:
        self.readings = readings
        """The latest reading of each slot that has ever been on this GPU."""
        self.slots = list(readings)
        """The slots that are on it now. On a cluster, a slot can move when its node is lost."""
        self.controller = ConcurrencyController()
        self.running: list[Placement] = []
        self.waiting: Placement | None = None
        self.timeout_allowance_seconds = 0.0
        """The total time that a trial which always ran here would have lost to the others under equal shares."""

        self._time = now
        self._trial_seconds = 0.0
        self._last_cold_start_time = -math.inf
        self._has_process_memory = False
        self._min_used_bytes = self.device.used_bytes
        self._latest_reading_time = -math.inf

        self._max_trial_count = 0
        self._peak_used_bytes = 0
        self._utilization_sum = 0.0
        self._utilization_count = 0

    @property
    def device(self) -> GpuReading:
        return self._get_latest_reading().gpu

    @property
    def host(self) -> HostReading:
        return self._get_latest_reading().host

    @property
    def is_warming_up(self) -> bool:
        """Whether a slot's first trial has yet to show its load, so that the GPU is not in a steady state."""
        return any(trial.is_cold_start and not trial.is_warmed_up for trial in self.running)

    def get_foreign_bytes(self) -> int:
        """Return the memory that is used by other processes than the workers."""
        if not self._has_process_memory:
            return self._min_used_bytes
        return max(0, self.device.used_bytes - sum(reading.gpu_bytes for reading in self.readings.values()))

    def advance_clock(self, now: float) -> None:
        """Account for the time since the last call. Call this before any change to `running`."""
        elapsed_seconds = now - self._time
        self._time = now
        self._trial_seconds += elapsed_seconds * len(self.running)
        if self.running:
            self.timeout_allowance_seconds += elapsed_seconds * (1 - 1 / len(self.running))
        if self.is_warming_up:
            self._last_cold_start_time = now

    def start_waiting_trial(self) -> Placement:
        trial = self.waiting
        assert trial
        self.waiting = None
        self.running.append(trial)
        trial.start = _Mark(self._time, self._trial_seconds, 0)
        trial.initial_allowance_seconds = self.timeout_allowance_seconds
        for running_trial in self.running:
            running_trial.has_shared |= len(self.running) > 1
        self._max_trial_count = max(self._max_trial_count, len(self.running))
        return trial

    def record_readings(self, readings: dict[int, SlotReading]) -> None:
        """Update the trials' memory and the GPU's utilization, if `readings` has a new one."""
        self.readings |= readings
        self.slots = list(readings)
        reading_time = self._get_latest_reading().time
        if reading_time <= self._latest_reading_time:
            return
        self._latest_reading_time = reading_time
        device = self.device
        self._has_process_memory |= any(reading.gpu_bytes for reading in readings.values())
        self._min_used_bytes = min(self._min_used_bytes, device.used_bytes)
        self._peak_used_bytes = max(self._peak_used_bytes, device.used_bytes)
        if not self.running:
            return

        utilization = 1.0 if device.utilization is None else device.utilization
        for trial in self.running:
            self._record_trial_memory(trial)
            if trial.active_since is None and trial.gpu_bytes and utilization > _ACTIVE_UTILIZATION:
                trial.active_since = self._time
            if trial.active_since is not None and self._time > trial.active_since + _WARM_UP_SECONDS:
                trial.is_warmed_up = True
        if all(trial.is_warmed_up or trial.active_since is not None for trial in self.running if trial.is_cold_start):
            self.controller.record_utilization(len(self.running), utilization)
        if device.utilization is not None:
            self._utilization_sum += device.utilization
            self._utilization_count += 1

    def record_report(self, trial: Placement, step: int) -> None:
        """Measure the throughput of `trial` between its previous report and this one, which is at `step`."""
        if trial.last_report and step > trial.last_report.step:
            self._record_interval(trial, trial.last_report, step)
        trial.last_report = _Mark(self._time, self._trial_seconds, step)
        trial.is_warmed_up = True

    def record_completion(self, trial: Placement, steps: int) -> None:
        """Measure the throughput of `trial` over all of its `steps`, unless it was measured between reports."""
        if trial.start and not trial.interval_count:
            self._record_interval(trial, trial.start, max(1, steps))

    def summarize_usage(self) -> GpuUsage:
        reading = self._get_latest_reading()
        mean_utilization = self._utilization_sum / self._utilization_count if self._utilization_count else None
        return GpuUsage(
            label=reading.label,
            name=reading.gpu.name,
            total_bytes=reading.gpu.total_bytes,
            trial_count=len(self.running),
            utilization=reading.gpu.utilization,
            used_bytes=reading.gpu.used_bytes,
            max_trial_count=self._max_trial_count,
            mean_utilization=mean_utilization and round(mean_utilization, 3),
            peak_bytes=self._peak_used_bytes,
        )

    def _record_trial_memory(self, trial: Placement) -> None:
        trial.reading_count += 1
        if trial.reading_count == 1:  # This reading may have been taken during the slot's previous trial.
            return
        if self._has_process_memory:
            trial.gpu_bytes = self.readings[trial.slot].gpu_bytes
        else:
            trial.gpu_bytes = (self.device.used_bytes - self._min_used_bytes) // len(self.running)
        trial.peak_bytes = max(trial.peak_bytes, trial.gpu_bytes)

    def _record_interval(self, trial: Placement, start: _Mark, end_step: int) -> None:
        seconds = self._time - start.time
        trial.interval_count += 1
        if seconds > 0 and self._last_cold_start_time <= start.time:
            concurrency = (self._trial_seconds - start.trial_seconds) / seconds
            self.controller.record_interval(trial.trial_id, end_step - start.step, seconds, concurrency, self._time)

    def _get_latest_reading(self) -> SlotReading:
        return max(self.readings.values(), key=lambda reading: reading.time)
