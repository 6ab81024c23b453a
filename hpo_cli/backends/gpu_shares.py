"""Resolve `gpus_per_trial` to the share of the GPUs that each worker slot gets, on one machine or on a cluster."""

import math
from typing import NamedTuple

from hpo_cli.backends.gpu_requirements import GpuRequirements
from hpo_cli.backends.packing import MAX_TRIALS_PER_GPU
from hpo_cli.core.formatting import format_count
from hpo_cli.manifest.schema import ResourcesConfig


class GpuShare(NamedTuple):
    """The GPUs of one slot."""

    gpus_per_trial: float
    is_adaptive: bool = False
    """Whether the packing policy decides how many of a GPU's slots are in use."""
    warning: str | None = None


class GpuTopology(NamedTuple):
    """The GPUs that a run may use."""

    gpu_count: int
    max_gpus_per_trial: int
    """How many GPUs one process can use."""
    max_trials_per_gpu: int
    """How many trials have a core on each GPU's machine."""
    exclusive_reason: str | None = None
    """Why trials cannot be packed on these GPUs."""


def choose_gpu_share(
    resources: ResourcesConfig, requirements: GpuRequirements, topology: GpuTopology, worker_limit: int
) -> GpuShare:
    """Return the share for a run that has at most `worker_limit` workers, or exactly that many if it names a number."""
    if resources.fixed_gpus_per_trial is not None:
        return GpuShare(resources.fixed_gpus_per_trial)
    if not topology.gpu_count:
        return GpuShare(0)
    advice = "set resources.gpus_per_trial to change that, or to 0 for none."
    launcher_gpu_count = int(min(requirements.launcher_gpu_count, topology.max_gpus_per_trial))
    if launcher_gpu_count > 1:
        warning = f"Each trial gets {format_count(launcher_gpu_count, 'GPU')}, for its launcher's processes; {advice}"
        return GpuShare(launcher_gpu_count, warning=warning)

    trials_per_gpu = math.ceil(worker_limit / topology.gpu_count)
    if resources.workers == "auto":
        trials_per_gpu = min(trials_per_gpu, topology.max_trials_per_gpu, MAX_TRIALS_PER_GPU)
    if trials_per_gpu <= 1:
        is_obvious = resources.workers != "auto" and topology.gpu_count == 1
        return GpuShare(1, warning=None if is_obvious else f"Each trial gets 1 GPU; {advice}")
    if resources.workers != "auto":
        return GpuShare(1 / trials_per_gpu, warning=f"Up to {trials_per_gpu} trials share each GPU; {advice}")
    if reason := topology.exclusive_reason or requirements.exclusive_reason:
        return GpuShare(1, warning=f"Each trial gets 1 GPU, since {reason}; {advice}")
    warning = f"Each GPU runs as many trials as raise its throughput, up to {trials_per_gpu}; {advice}"
    return GpuShare(1 / trials_per_gpu, is_adaptive=True, warning=warning)
