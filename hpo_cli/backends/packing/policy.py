"""Decide which GPU each trial runs on, and when it starts. This module reads no clock, process or device."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from hpo_cli.backends.packing.gpu_state import GpuState, Placement
from hpo_cli.backends.packing.memory import PeakMemoryModel
from hpo_cli.backends.packing.readings import SlotReading
from hpo_cli.core.gpu_usage import GpuUsage
from hpo_cli.core.space import SearchSpace

_MEMORY_HEADROOM = 0.05
"""The fraction of a GPU's memory that is left for peaks between two readings."""
_HOST_MEMORY_FACTOR = 1.25
_MATERIAL_FOREIGN_FRACTION = 0.05
_MAX_FOREIGN_FRACTION = 0.5
"""A GPU of which other users hold more is not used, unless a trial is known to fit or no other GPU is in use."""
_UPDATE_INTERVAL_SECONDS = 0.5
_CORE_USAGE_SMOOTHING = 0.1


class PackingPolicy:
    """Places trials with parameters from `space` in slots, several of which may share a GPU.

    Unless `is_adaptive`, every slot is used, except while a trial needs a GPU to itself.
    """

    def __init__(self, space: SearchSpace, is_adaptive: bool) -> None:
        self.has_misplaced_trials = False
        """Whether a trial has used another GPU than its own, which makes each GPU's readings meaningless."""
        self.depends_on_free_memory = False
        """Whether the trials adapt to their GPU's free memory, so that each needs a GPU to itself."""
        self.is_adaptive = is_adaptive
        self._memory_model = PeakMemoryModel(space)
        self._gpu_by_uuid: dict[str, GpuState] = {}
        self._placements: dict[int, tuple[GpuState, Placement]] = {}
        self._warm_slots: set[int] = set()
        self._exclusive_ids: set[int] = set()
        self._max_host_bytes = 0
        self._cores_per_trial = 1.0
        self._last_update_time = -math.inf

    def record_readings(self, readings: Mapping[int, SlotReading], now: float) -> None:
        """Advance the clock to `now`, and take the latest `readings`, by slot. A slot without one is not used."""
        readings_by_uuid = defaultdict[str, dict[int, SlotReading]](dict)
        for slot, reading in readings.items():
            readings_by_uuid[reading.gpu.uuid][slot] = reading
            self.has_misplaced_trials |= reading.is_on_other_gpu
            self._max_host_bytes = max(self._max_host_bytes, reading.host_bytes)
        for uuid in readings_by_uuid:
            if uuid not in self._gpu_by_uuid:
                self._gpu_by_uuid[uuid] = GpuState(readings_by_uuid[uuid], now)
        should_update = self.is_adaptive and now >= self._last_update_time + _UPDATE_INTERVAL_SECONDS
        if should_update:
            self._last_update_time = now
        for uuid, gpu in self._gpu_by_uuid.items():
            gpu.advance_clock(now)
            gpu.record_readings(readings_by_uuid[uuid])
            if should_update and gpu.running and not gpu.is_warming_up:
                self._learn_from_running_trials(gpu)
                device = gpu.device
                gpu.controller.update_limit(now, not device.has_mps and device.utilization is not None)

    def advance_clock(self, now: float) -> None:
        """Account for the time up to `now`. Call this or `record_readings` before a trial starts or ends."""
        for gpu in self._gpu_by_uuid.values():
            gpu.advance_clock(now)

    def can_place_trial(self, free_slots: Collection[int]) -> bool:
        """Return whether one of `free_slots` is on a GPU that should get another trial."""
        return bool(self._list_open_slots(free_slots))

    def place_trial(self, trial_id: int, params: dict[str, Any], free_slots: Collection[int]) -> Placement:
        """Reserve one of `free_slots` for `trial_id`, which `start_trials` then starts. `can_place_trial` must hold."""
        predicted_bytes = self._memory_model.predict_peak(params) if self.is_adaptive else 0
        is_exclusive = self.depends_on_free_memory or trial_id in self._exclusive_ids

        def get_preference(candidate: tuple[GpuState, int]) -> tuple[float, ...]:
            gpu, slot = candidate
            spare_bytes = self._get_spare_bytes(gpu, slot)
            is_contended = self._has_foreign_load(gpu) if is_exclusive else spare_bytes < predicted_bytes
            return is_contended, len(gpu.running), slot not in self._warm_slots, -spare_bytes, slot

        gpu, slot = min(self._list_open_slots(free_slots), key=get_preference)
        placement = Placement(trial_id, params, slot, predicted_bytes, is_exclusive, slot not in self._warm_slots)
        gpu.waiting = placement
        self._placements[trial_id] = (gpu, placement)
        return placement

    def start_trials(self) -> list[Placement]:
        """Return the waiting trials that can start now, and count them as running."""
        started_trials = []
        for gpu in self._gpu_by_uuid.values():
            trial = gpu.waiting
            if trial is None:
                continue
            has_memory = not self.is_adaptive or self._get_spare_bytes(gpu, trial.slot) >= trial.predicted_bytes
            if not gpu.running or (has_memory and not trial.is_exclusive):
                started_trials.append(gpu.start_waiting_trial())
        return started_trials

    def record_report(self, trial_id: int, step: int) -> None:
        gpu, trial = self._placements[trial_id]
        gpu.record_report(trial, step)

    def remove_trial(self, trial_id: int, completed_steps: int | None = None) -> Placement:
        """Free the slot of `trial_id`, and return its placement. `completed_steps` is None unless it completed."""
        gpu, trial = self._placements.pop(trial_id)
        if trial is gpu.waiting:
            gpu.waiting = None
            return trial
        if completed_steps is not None:
            gpu.record_completion(trial, completed_steps)
            trial.is_warmed_up = True
        self._record_peak(trial)
        gpu.running.remove(trial)
        if trial.is_warmed_up:
            self._warm_slots.add(trial.slot)
        return trial

    def has_memory_contention(self, trial_id: int) -> bool:
        """Return whether other trials, idle workers or other users may have taken memory that `trial_id` needed."""
        gpu, trial = self._placements[trial_id]
        return not trial.is_exclusive and (len(gpu.slots) > 1 or self._has_foreign_load(gpu))

    def require_exclusive_gpu(self, trial_id: int) -> None:
        """Give each further attempt of `trial_id` a GPU to itself."""
        self._exclusive_ids.add(trial_id)

    def get_sibling_slots(self, trial_id: int) -> list[int]:
        """Return all slots on the GPU of `trial_id`."""
        return self._placements[trial_id][0].slots

    def get_timeout_allowances(self) -> dict[int, float]:
        """Return, by trial id, the seconds that each running trial has lost to others if they have equal shares."""
        return {
            trial.trial_id: gpu.timeout_allowance_seconds - trial.initial_allowance_seconds
            for gpu in self._gpu_by_uuid.values()
            for trial in gpu.running
        }

    def summarize_usage(self) -> list[GpuUsage]:
        """Return the usage of each GPU that has had a trial, and that the driver reports."""
        usages = (gpu.summarize_usage() for gpu in self._gpu_by_uuid.values())
        return [usage for usage in usages if usage.max_trial_count and usage.total_bytes]

    def _learn_from_running_trials(self, gpu: GpuState) -> None:
        for trial in gpu.running:
            self._record_peak(trial)
        used_cores = sum(gpu.readings[trial.slot].used_cores for trial in gpu.running) / len(gpu.running)
        self._cores_per_trial += _CORE_USAGE_SMOOTHING * (used_cores - self._cores_per_trial)

    def _record_peak(self, trial: Placement) -> None:
        if (trial.is_warmed_up or trial.is_exclusive) and trial.reading_count > 1:
            self._memory_model.record_peak(trial.trial_id, trial.params, trial.peak_bytes)

    def _list_open_slots(self, free_slots: Collection[int]) -> list[tuple[GpuState, int]]:
        return [
            (gpu, slot)
            for gpu in self._gpu_by_uuid.values()
            if gpu.waiting is None and not any(trial.is_exclusive for trial in gpu.running)
            for slot in gpu.slots
            if slot in free_slots and self._admits_trial(gpu, slot)
        ]

    def _admits_trial(self, gpu: GpuState, slot: int) -> bool:
        """Return whether to give `slot` a trial, whose parameters are not yet known."""
        if not (self.is_adaptive and self._placements):
            return True
        min_peak_bytes = self._memory_model.get_min_peak()
        if not gpu.running:
            total_bytes = gpu.device.total_bytes
            foreign_bytes = gpu.get_foreign_bytes()
            is_known_to_fit = 0 < min_peak_bytes <= (1 - _MEMORY_HEADROOM) * total_bytes - foreign_bytes
            return is_known_to_fit or foreign_bytes <= _MAX_FOREIGN_FRACTION * total_bytes
        return (
            len(gpu.running) < gpu.controller.limit
            and gpu.device.is_shareable
            and not (self.has_misplaced_trials or self.depends_on_free_memory)
            and self._get_spare_bytes(gpu, slot) >= min_peak_bytes
            and self._has_host_capacity(gpu, slot)
        )

    def _get_spare_bytes(self, gpu: GpuState, slot: int) -> float:
        """Return the memory that a trial in `slot` could use once the running trials have reached their peaks."""
        committed_bytes = sum(max(trial.predicted_bytes, trial.peak_bytes) for trial in gpu.running)
        occupied_slots = {slot, *(trial.slot for trial in gpu.running)}
        idle_bytes = sum(reading.gpu_bytes for other, reading in gpu.readings.items() if other not in occupied_slots)
        usable_bytes = (1 - _MEMORY_HEADROOM) * gpu.device.total_bytes - gpu.get_foreign_bytes()
        return usable_bytes - idle_bytes - committed_bytes

    def _has_host_capacity(self, gpu: GpuState, slot: int) -> bool:
        """Return whether the machine of `gpu` has the cores and the memory for another trial in `slot`."""
        host = gpu.host
        readings = [gpu.readings[slot]]
        for other_gpu, trial in self._placements.values():
            if other_gpu.host.name == host.name:
                readings.append(other_gpu.readings[trial.slot])
        growth_bytes = sum(_HOST_MEMORY_FACTOR * self._max_host_bytes - reading.host_bytes for reading in readings)
        has_idle_core = (len(readings) - 1) * self._cores_per_trial <= host.core_count - self._cores_per_trial / 2
        return has_idle_core and growth_bytes <= host.available_bytes

    def _has_foreign_load(self, gpu: GpuState) -> bool:
        return gpu.get_foreign_bytes() > _MATERIAL_FOREIGN_FRACTION * gpu.device.total_bytes
