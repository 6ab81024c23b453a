"""Divide the CPUs and GPUs of a Ray cluster among slots. `nodes` are the live entries of `ray.nodes()`."""

from collections.abc import Sequence
from typing import Any

from hpo_cli.backends.gpu_requirements import GpuRequirements
from hpo_cli.backends.gpu_shares import GpuTopology, choose_gpu_share
from hpo_cli.backends.slots import SlotAllocation
from hpo_cli.core.errors import UsageError
from hpo_cli.manifest.schema import ResourcesConfig

type Node = dict[str, Any]

_ROUNDING_TOLERANCE = 1e-9


def plan_cluster_slots(
    nodes: Sequence[Node], resources: ResourcesConfig, worker_limit: int, requirements: GpuRequirements
) -> SlotAllocation:
    """Return at most `worker_limit` slots, or exactly that many if `resources` names a number of workers.

    GPUs are requested by default, or every trial would see all of its node's and use the first.
    """
    cpus = resources.cpus_per_trial or 1
    gpu_and_trial_counts = [
        (gpu_count, trial_count)
        for node in nodes
        if (gpu_count := int(node["Resources"].get("GPU", 0))) and (trial_count := compute_node_capacity(node, cpus, 0))
    ]
    topology = GpuTopology(
        gpu_count=sum(gpu_count for gpu_count, _ in gpu_and_trial_counts),
        max_gpus_per_trial=max((gpu_count for gpu_count, _ in gpu_and_trial_counts), default=0),
        # Ray fills one GPU before the next, so a node with too few CPUs for its slots would leave GPUs unused.
        max_trials_per_gpu=min((trials // gpus for gpus, trials in gpu_and_trial_counts), default=0),
    )
    if resources.workers == "auto" and resources.fixed_gpus_per_trial is None and worker_limit > topology.gpu_count > 0:
        worker_limit -= worker_limit % topology.gpu_count  # For the same reason, every GPU gets equally many.
    share = choose_gpu_share(resources, requirements, topology, worker_limit)
    gpus = share.gpus_per_trial
    capacity = sum(compute_node_capacity(node, cpus, gpus) for node in nodes)
    if not capacity:
        raise UsageError(f"no Ray node has {cpus:g} CPUs and {gpus:g} GPUs for a trial; lower them, or add a node")
    return SlotAllocation(
        worker_count=min(capacity, worker_limit) if resources.workers == "auto" else worker_limit,
        thread_count=max(1, int(cpus)),
        warning=share.warning,
        is_monitored=0 < gpus <= 1,
        is_adaptive=share.is_adaptive,
        gpus_per_slot=gpus,
    )


def compute_node_capacity(node: Node, cpus: float, gpus: float) -> int:
    """Return how many trials that need `cpus` and `gpus` fit on `node` at once."""
    cpu_capacity = int(node["Resources"].get("CPU", 0) / cpus + _ROUNDING_TOLERANCE)
    if not gpus:
        return cpu_capacity
    gpu_count = node["Resources"].get("GPU", 0)
    if gpus < 1:  # A fractional request cannot span two GPUs.
        trials_per_gpu = int(1 / gpus + _ROUNDING_TOLERANCE)
        return min(cpu_capacity, int(gpu_count * trials_per_gpu))
    return min(cpu_capacity, int(gpu_count / gpus))
