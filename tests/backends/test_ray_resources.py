"""Dividing a cluster's CPUs and GPUs among slots."""

import pytest

from hpo_cli.backends.gpu_requirements import GpuRequirements
from hpo_cli.backends.ray_resources import plan_cluster_slots
from hpo_cli.manifest.schema import ResourcesConfig

pytestmark = pytest.mark.quick

NODES = [{"Resources": {"CPU": 32, "GPU": 2}}, {"Resources": {"CPU": 8, "GPU": 2}}, {"Resources": {"CPU": 64}}]


@pytest.mark.parametrize(
    ("resources", "worker_limit", "requirements", "expected"),
    [
        ({}, 100, {}, (16, 1 / 4, True)),
        ({}, 11, {}, (8, 1 / 2, True)),
        ({}, 3, {}, (3, 1, False)),
        ({}, 100, {"exclusive_reason": "latency may be a timing"}, (4, 1, False)),
        ({}, 100, {"launcher_gpu_count": 8}, (2, 2, False)),
        ({"workers": 2}, 2, {}, (2, 1, False)),
        ({"workers": 12}, 12, {}, (12, 1 / 3, False)),
        ({"gpus_per_trial": 0}, 1000, {}, (104, 0, False)),
    ],
)
def test_slots_cover_every_gpu(resources, worker_limit, requirements, expected):
    slots = plan_cluster_slots(NODES, ResourcesConfig(**resources), worker_limit, GpuRequirements(**requirements))
    assert (slots.worker_count, slots.gpus_per_slot, slots.is_adaptive) == expected
