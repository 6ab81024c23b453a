"""Simulated GPUs on a virtual clock, and a loop that runs jobs on them through `PackedBackend` as the runner does."""

import random
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from helpers.project import SEARCH_MANIFEST, resolve_manifest
from hpo_cli.backends.packing.backend import PackedBackend
from hpo_cli.backends.packing.policy import PackingPolicy
from hpo_cli.backends.packing.pool import SlotPool
from hpo_cli.backends.packing.readings import GpuReading, HostReading, SlotReading
from hpo_cli.core.aggregation import Objective, ReportBatch
from hpo_cli.worker.job import Job, JobOutcome, JobProgress, JobSpec

GIB = 2**30
TICK_SECONDS = 0.25
TOTAL_GIB = 40
SPACE = resolve_manifest(SEARCH_MANIFEST).space


@dataclass
class Workload:
    """How a trial behaves. `x` is its parameter, between 0 and 1, and `progress` is its completed fraction."""

    utilization: float = 0.1
    """The fraction of a GPU's time that it needs to run at full speed."""
    switch_overhead: float = 0.0
    """The fraction of its speed that it loses when it shares a GPU."""
    startup_seconds: float = 2.0
    report_count: int = 10
    cores: float = 1.0
    host_gib: float = 1.0
    get_seconds: Callable = lambda x: 20.0
    get_gib: Callable = lambda x, progress: 1.0
    max_total_speed: float = 100.0
    """A bottleneck outside the GPU, such as a disk, in multiples of one trial's speed."""
    get_marker_name: Callable = lambda x: None
    """The marker file that the runtime writes for the trial, if any."""


@dataclass
class Machine:
    """The hardware. `get_foreign_load` maps a GPU's index and the time to other users' GiB and utilization."""

    gpu_count: int = 1
    slots_per_gpu: int = 8
    core_count: int = 32
    host_gib: float = 256.0
    has_process_memory: bool = True
    has_utilization: bool = True
    has_mps: bool = False
    get_foreign_load: Callable = lambda gpu_index, time: (0.0, 0.0)


@dataclass
class _Attempt:
    job: Job
    start_time: float
    timeout: float | None
    progress: float = 0.0
    step: int = 0
    gib: float = 0.0
    speed: float = 0.0


class SimulatedPool(SlotPool):
    """Runs `workload` on `machine`. Slot i is on GPU i modulo the GPU count."""

    def __init__(self, machine, workload):
        self.machine = machine
        self.workload = workload
        self.time = 0.0
        self.attempt_by_slot = {}
        self.trial_counts = []
        """The time and the number of trials on each GPU, at each tick."""
        self._slots = range(machine.gpu_count * machine.slots_per_gpu)

    def has_free_slot(self):
        return bool(self.get_free_slots())

    def get_free_slots(self):
        return [slot for slot in self._slots if slot not in self.attempt_by_slot]

    def submit(self, job):
        raise AssertionError("PackedBackend must choose the slot")

    def submit_to_slot(self, job, slot):
        assert slot not in self.attempt_by_slot
        self.attempt_by_slot[slot] = _Attempt(job, self.time, job.spec.timeout)

    def set_timeout(self, trial_id, timeout):
        for attempt in self.attempt_by_slot.values():
            if attempt.job.trial_id == trial_id:
                attempt.timeout = timeout

    def cancel(self, *trial_ids):
        attempts = self.attempt_by_slot.items()
        self.attempt_by_slot = {slot: attempt for slot, attempt in attempts if attempt.job.trial_id not in trial_ids}

    def release_idle_memory(self, slots):
        """Simulated workers hold no memory between trials."""

    def send_decision(self, trial_id, should_continue):
        """Simulated trials have no rungs."""

    def close(self):
        self.attempt_by_slot.clear()

    def get_time(self):
        return self.time

    def poll(self, timeout):
        self.time += TICK_SECONDS
        gpu_indices = range(self.machine.gpu_count)
        self.trial_counts.append((self.time, [len(self._get_attempts(index)) for index in gpu_indices]))
        messages = [message for index in gpu_indices for message in self._advance_gpu(index)]
        self.cancel(*(message.trial_id for message in messages if isinstance(message, JobOutcome)))
        return messages

    def get_readings(self):
        machine, workload = self.machine, self.workload
        available_gib = machine.host_gib - workload.host_gib * len(self.attempt_by_slot)
        host = HostReading("host", machine.core_count, available_gib * GIB)
        gpus = [self._read_gpu(index) for index in range(machine.gpu_count)]
        readings = {}
        for slot in self._slots:
            gpu = gpus[slot % machine.gpu_count]
            usage = ()
            if attempt := self.attempt_by_slot.get(slot):
                gpu_bytes = round(attempt.gib * GIB) if machine.has_process_memory else 0
                usage = (gpu_bytes, workload.host_gib * GIB, workload.cores)
            readings[slot] = SlotReading(self.time, gpu.uuid, gpu, host, *usage)
        return readings

    def _get_attempts(self, gpu_index):
        return [attempt for slot, attempt in self.attempt_by_slot.items() if slot % self.machine.gpu_count == gpu_index]

    def _get_free_gib(self, gpu_index):
        foreign_gib, _ = self.machine.get_foreign_load(gpu_index, self.time)
        return TOTAL_GIB - foreign_gib - sum(attempt.gib for attempt in self._get_attempts(gpu_index))

    def _read_gpu(self, gpu_index):
        machine = self.machine
        _, utilization = machine.get_foreign_load(gpu_index, self.time)
        speeds = [attempt.speed for attempt in self._get_attempts(gpu_index) if attempt.speed]
        utilization += self.workload.utilization * sum(speeds) / (1 - self._get_overhead(len(speeds)))
        if machine.has_mps and speeds:
            utilization = 1.0
        utilization = min(1.0, utilization) if machine.has_utilization else None
        free_bytes = round(self._get_free_gib(gpu_index) * GIB)
        return GpuReading(f"GPU {gpu_index}", "Simulated", TOTAL_GIB * GIB, free_bytes, utilization, machine.has_mps)

    def _get_overhead(self, training_count):
        return self.workload.switch_overhead if training_count > 1 else 0.0

    def _advance_gpu(self, gpu_index):
        """Yield the messages of one tick. The training trials and the foreign load share the GPU's time."""
        workload = self.workload
        attempts = self._get_attempts(gpu_index)
        training = [attempt for attempt in attempts if self.time > attempt.start_time + workload.startup_seconds]
        _, foreign_utilization = self.machine.get_foreign_load(gpu_index, self.time)
        demand = max(1.0, foreign_utilization + workload.utilization * len(training))
        speed = min(1 / demand, workload.max_total_speed / max(1, len(training)))
        speed *= 1 - self._get_overhead(len(training))
        for attempt in training:
            trial_id, x = attempt.job.trial_id, attempt.job.params["x"]
            attempt.speed = speed
            attempt.progress += speed * TICK_SECONDS / workload.get_seconds(x)
            attempt.gib = workload.get_gib(x, attempt.progress)
            step = int(attempt.progress * workload.report_count)
            if self._get_free_gib(gpu_index) < 0:
                attempt.gib = 0.0
                yield JobOutcome(trial_id, "failed", error="torch.OutOfMemoryError: CUDA out of memory.")
            elif attempt.timeout and self.time > attempt.start_time + attempt.timeout:
                yield JobOutcome(trial_id, "failed", error="timeout: still running", has_timed_out=True)
            elif attempt.progress >= 1:
                if marker_name := workload.get_marker_name(x):
                    Path(attempt.job.directory, marker_name).touch()
                yield JobOutcome(trial_id, "completed", steps=workload.report_count)
            elif step > attempt.step:
                attempt.step = step
                yield JobProgress(trial_id, [ReportBatch(["loss"], [[step, 0.0, 1.0]])])


@dataclass
class SimulationResult:
    pool: SimulatedPool
    backend: PackedBackend
    statuses: dict = field(default_factory=dict)
    """The final status of each trial, by id."""
    lost_count: int = 0

    @property
    def seconds(self):
        return self.pool.time

    def get_max_concurrency(self, gpu_index=0, start_time=0.0, end_time=float("inf")):
        return max(counts[gpu_index] for time, counts in self.pool.trial_counts if start_time <= time <= end_time)


def simulate_packing(workload, machine=None, trial_count=40, timeout=None, is_adaptive=True, seed=0, directory=None):
    """Run `trial_count` trials of `workload` with random parameters, resubmitting those that are lost."""
    pool = SimulatedPool(machine or Machine(), workload)
    backend = PackedBackend(pool, PackingPolicy(SPACE, is_adaptive))
    spec = JobSpec("command", [], "", "", 0, Objective("loss", "minimize"), timeout=timeout)
    rng = random.Random(seed)
    jobs = [
        Job(trial_id, spec, {"x": rng.random()}, 0, tempfile.mkdtemp(dir=directory) if directory else "/nonexistent")
        for trial_id in range(trial_count)
    ]
    queue = deque(jobs)
    result = SimulationResult(pool, backend)
    while len(result.statuses) < trial_count:
        assert pool.time < 100_000, "the trials do not finish"
        while queue and backend.has_free_slot():
            backend.submit(queue.popleft())
        for message in backend.poll(TICK_SECONDS):
            if isinstance(message, JobOutcome) and message.status == "lost":
                result.lost_count += 1
                queue.appendleft(jobs[message.trial_id])
            elif isinstance(message, JobOutcome):
                result.statuses[message.trial_id] = message.status
    return result
