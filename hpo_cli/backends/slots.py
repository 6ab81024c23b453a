"""Allocate the local machine's cores and GPUs to worker slots."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpo_cli.backends.gpu_requirements import GpuRequirements
from hpo_cli.backends.gpu_shares import GpuShare, GpuTopology, choose_gpu_share
from hpo_cli.backends.gpus import VisibleGpus, build_gpu_environment, find_visible_gpus
from hpo_cli.core.errors import UsageError
from hpo_cli.manifest.schema import ResourcesConfig
from hpo_cli.manifest.size_limits import MAX_WORKERS

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "LOKY_MAX_CPU_COUNT",
)
# These default to OMP_NUM_THREADS. Setting them would override a script that lowers only that
# variable, so they are capped only if they are already set.
_OMP_OVERRIDE_VARIABLES = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class SlotAllocation:
    """The number of workers, and the threads and GPUs of each."""

    worker_count: int
    thread_count: int
    gpus: tuple[str, ...] | None = None
    """The comma-separated device ids of each slot, or None to leave all GPUs visible."""
    warning: str | None = None
    """A message for the user about an automatic choice or about oversubscription."""
    is_monitored: bool = False
    """Whether each slot has one GPU, whose state is measured."""
    is_adaptive: bool = False
    """Whether the packing policy decides how many of the slots are in use."""
    gpus_per_slot: float = 0
    """The share of the GPUs that each slot has. A cluster's scheduler then chooses the devices."""

    def build_environments(self) -> list[dict[str, str]]:
        """Return the environment variables to set for each worker."""
        thread_environment = build_thread_environment(self.thread_count)
        environments = []
        for slot in range(self.worker_count):
            gpu_environment = build_gpu_environment(self.gpus[slot]) if self.gpus else {}
            environments.append(thread_environment | gpu_environment)
        return environments


def build_thread_environment(thread_count: int) -> dict[str, str]:
    """Return variables that limit libraries to `thread_count` threads, or to the user's lower limit."""
    environment = {}
    for name in (*_THREAD_VARIABLES, *(os.environ.keys() & _OMP_OVERRIDE_VARIABLES)):
        user_value = os.environ.get(name, "")
        is_lower = user_value.isdecimal() and 0 < int(user_value) < thread_count
        environment[name] = user_value if is_lower else str(thread_count)
    return environment


def plan_local_slots(
    resources: ResourcesConfig, max_auto_workers: int, max_workers: int, requirements: GpuRequirements
) -> SlotAllocation:
    """Divide the usable cores and visible GPUs among workers. See `Backend.plan_slots` for the arguments."""
    core_count = count_usable_cores()
    cpus_per_trial = resources.cpus_per_trial
    if cpus_per_trial and cpus_per_trial > core_count:
        raise UsageError(
            f"resources.cpus_per_trial: {cpus_per_trial:g} is more than the {core_count} usable cores; lower it"
        )
    capacity = int(core_count / (cpus_per_trial or 1) + _ROUNDING_TOLERANCE)
    worker_count = max_auto_workers if resources.workers == "auto" else min(resources.workers, max_workers)

    visible_gpus = VisibleGpus() if resources.gpus_per_trial == 0 else find_visible_gpus()
    share = _choose_local_share(resources, requirements, visible_gpus, capacity, worker_count)
    warnings = [visible_gpus.warning, share.warning]
    gpu_slots = _partition_gpus(visible_gpus.device_ids, share.gpus_per_trial) if share.gpus_per_trial else None
    if resources.workers == "auto":
        if cpus_per_trial or not gpu_slots:
            worker_count = min(worker_count, capacity)
        if gpu_slots:
            worker_count = min(worker_count, len(gpu_slots))
        elif requirements.timing_metric and worker_count > 1:
            worker_count = 1
            warnings.append(
                f"One trial runs at a time, since others would distort {requirements.timing_metric}; "
                "set resources.workers to run more."
            )
    elif gpu_slots and worker_count > len(gpu_slots):
        worker_count = len(gpu_slots)
        warnings.append(f"The GPUs have capacity for {worker_count} trials, so that many workers run.")
    elif cpus_per_trial and worker_count > capacity:
        warnings.append(f"{worker_count} workers share {core_count} cores, so their threads compete.")

    return SlotAllocation(
        worker_count,
        thread_count=max(1, int(cpus_per_trial) if cpus_per_trial else core_count // worker_count),
        gpus=("",) * worker_count if resources.gpus_per_trial == 0 else gpu_slots,
        warning=" ".join(filter(None, warnings)) or None,
        is_monitored=visible_gpus.is_monitored and 0 < share.gpus_per_trial <= 1,
        is_adaptive=share.is_adaptive,
        gpus_per_slot=share.gpus_per_trial,
    )


def _choose_local_share(
    resources: ResourcesConfig, requirements: GpuRequirements, gpus: VisibleGpus, core_capacity: int, worker_limit: int
) -> GpuShare:
    """Call `choose_gpu_share` for this machine, whose cores suffice for `core_capacity` trials."""
    gpu_count = len(gpus.device_ids)
    whole_gpu_count = len(_exclude_mig_instances(gpus.device_ids))
    topology = GpuTopology(gpu_count, whole_gpu_count, core_capacity // max(1, gpu_count), gpus.exclusive_reason)
    return choose_gpu_share(resources, requirements, topology, worker_limit)


def count_usable_cores(
    cgroup_root: Path = Path("/sys/fs/cgroup"), membership_path: Path = Path("/proc/self/cgroup")
) -> int:
    """Return the minimum of the process's CPU affinity, its Slurm allocation and its cgroup quotas.

    `cgroup_root` is the cgroup mount point, and `membership_path` lists the process's cgroups.
    """
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    # Not every Slurm site confines a job to its cores. A batch script may use all that the job has on
    # its node, and an `srun` task only its own.
    slurm_variables = ["SLURM_CPUS_ON_NODE"]
    if "SLURM_STEP_ID" in os.environ:
        slurm_variables.append("SLURM_CPUS_PER_TASK")
    for name in slurm_variables:
        value = os.environ.get(name, "")
        if value.isdecimal():
            limits.append(max(1, int(value)))
    limits.extend(_iter_cgroup_core_limits(cgroup_root, membership_path))
    return min(limits)


def _iter_cgroup_core_limits(cgroup_root: Path, membership_path: Path) -> Iterator[int]:
    """Yield the CPU quota, in whole cores, of each of the process's cgroups and their ancestors."""
    cgroups = {Path()}
    with contextlib.suppress(OSError):
        for line in membership_path.read_text().splitlines():
            cgroup = Path(line.split(":", 2)[2].lstrip("/"))
            cgroups.update([cgroup, *cgroup.parents])
    for cgroup in cgroups:
        v1_directory = cgroup_root / "cpu" / cgroup
        v1_paths = [v1_directory / "cpu.cfs_quota_us", v1_directory / "cpu.cfs_period_us"]
        v2_paths = [cgroup_root / cgroup / "cpu.max"]
        for paths in (v2_paths, v1_paths):
            try:
                quota, period = map(int, " ".join(path.read_text() for path in paths).split())
            except OSError, ValueError:  # The file is missing, or the quota is "max".
                continue
            if quota > 0:
                yield max(1, quota // period)


def _partition_gpus(device_ids: Sequence[str], gpus_per_trial: float) -> tuple[str, ...]:
    """Return the comma-separated `device_ids` of as many slots as `gpus_per_trial` allows."""
    if gpus_per_trial > len(device_ids):
        raise UsageError(
            f"resources.gpus_per_trial: needs {gpus_per_trial:g}, but {len(device_ids)} GPUs are visible; "
            "lower it, or check nvidia-smi and CUDA_VISIBLE_DEVICES (for AMD, set HIP_VISIBLE_DEVICES)"
        )
    if gpus_per_trial < 1:
        # Round-robin order balances the load when there are fewer workers than slots.
        trials_per_gpu = min(MAX_WORKERS, math.floor(1 / gpus_per_trial + _ROUNDING_TOLERANCE))
        return tuple(device_ids) * trials_per_gpu
    group_size = int(gpus_per_trial)
    if group_size > 1:
        device_ids = _exclude_mig_instances(device_ids)
        if group_size > len(device_ids):
            raise UsageError(
                f"resources.gpus_per_trial: needs {group_size}, but only {len(device_ids)} of the visible GPUs are "
                "whole, and a process cannot use two MIG slices; lower it"
            )
    group_starts = range(0, len(device_ids) - group_size + 1, group_size)
    return tuple(",".join(device_ids[start : start + group_size]) for start in group_starts)


def _exclude_mig_instances(device_ids: Sequence[str]) -> list[str]:
    return [device_id for device_id in device_ids if not device_id.startswith("MIG-")]
