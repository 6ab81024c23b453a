"""Allocating cores and GPUs to workers. The GPUs are only identifiers; nothing runs on them."""

import os

import pytest

from helpers.hardware import hide_gpus, install_fake_driver
from helpers.project import QUADRATIC_SOURCE, SEARCH_MANIFEST, resolve_manifest
from hpo_cli import UsageError
from hpo_cli.backends import slots
from hpo_cli.backends.gpu_requirements import GpuRequirements
from hpo_cli.manifest.schema import ResourcesConfig

GPU_IDS = ("3", "5", "GPU-ab", "7")


@pytest.fixture(autouse=True)
def no_real_gpus(tmp_path, monkeypatch):
    hide_gpus(monkeypatch, tmp_path)


@pytest.fixture
def plan_slots(monkeypatch):
    """Return a function that allocates slots on a host with 16 cores and the four `GPU_IDS`."""
    monkeypatch.setattr(slots, "count_usable_cores", lambda: 16)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,GPU-ab,7,-1,2")  # CUDA ignores everything from an invalid id on.

    def allocate_slots(useful_worker_count=100, requirements=None, **resources):
        requirements = requirements or GpuRequirements()
        return slots.plan_local_slots(ResourcesConfig(**resources), useful_worker_count, 100, requirements)

    return allocate_slots


def get_device_variables(allocation, name):
    return [environment[name] for environment in allocation.build_environments()]


@pytest.mark.parametrize(
    ("options", "worker_count", "thread_count"),
    [({}, 16, 1), ({"useful_worker_count": 4}, 4, 4), ({"cpus_per_trial": 5}, 3, 5)],
)
def test_cores_are_divided_among_workers(plan_slots, monkeypatch, options, worker_count, thread_count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    allocation = plan_slots(**options)
    assert allocation.worker_count == worker_count
    assert allocation.thread_count == thread_count
    assert allocation.gpus is None


def test_timing_gets_one_worker_unless_more_are_requested(plan_slots):
    requirements = GpuRequirements(timing_metric="latency_ms")
    assert plan_slots(requirements=requirements, gpus_per_trial=0).worker_count == 1
    assert plan_slots(requirements=requirements, gpus_per_trial=0, workers=4).worker_count == 4


def test_cores_can_be_oversubscribed(plan_slots, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert plan_slots(cpus_per_trial=0.5).worker_count == 32
    assert plan_slots(workers=40).thread_count == 1


def test_excess_cpus_per_trial_is_rejected(plan_slots, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UsageError, match="more than the 16 usable cores"):
        plan_slots(cpus_per_trial=17)


def test_gpus_per_trial_divides_visible_gpus(plan_slots):
    assert plan_slots(gpus_per_trial=1).gpus == GPU_IDS
    assert plan_slots(gpus_per_trial=2).gpus == ("3,5", "GPU-ab,7")
    assert plan_slots(gpus_per_trial=0.4).gpus == GPU_IDS * 2
    assert plan_slots(gpus_per_trial=0.1, cpus_per_trial=2).worker_count == 8
    assert plan_slots(gpus_per_trial=3, workers=9).worker_count == 1
    assert set(plan_slots(gpus_per_trial=0).gpus) == {""}
    with pytest.raises(UsageError, match="needs 5, but 4 GPUs are visible"):
        plan_slots(gpus_per_trial=5)


@pytest.fixture
def two_monitored_gpus(plan_slots, monkeypatch, tmp_path):
    install_fake_driver(monkeypatch, tmp_path, [{"uuid": "GPU-a"}, {"uuid": "GPU-b"}])


@pytest.mark.parametrize(
    ("options", "worker_count", "is_adaptive"),
    [
        ({}, 16, True),
        ({"gpus_per_trial": "auto"}, 16, True),
        ({"cpus_per_trial": 4}, 4, True),
        ({"useful_worker_count": 5}, 5, True),
        ({"useful_worker_count": 2}, 2, False),
        ({"workers": 6}, 6, False),
        ({"gpus_per_trial": 0.5}, 4, False),
        ({"requirements": GpuRequirements(exclusive_reason="latency may be a timing")}, 2, False),
    ],
)
def test_monitored_gpus_are_packed_by_default(plan_slots, two_monitored_gpus, options, worker_count, is_adaptive):
    allocation = plan_slots(**options)
    assert allocation.worker_count == worker_count
    assert allocation.is_adaptive == is_adaptive
    assert allocation.is_monitored


@pytest.mark.parametrize("value", ["half", -1])
def test_invalid_gpus_per_trial_is_rejected(value):
    with pytest.raises(UsageError, match=r"resources\.gpus_per_trial: must be `auto`, an integer"):
        resolve_manifest(SEARCH_MANIFEST | {"resources": {"gpus_per_trial": value}})


def test_launcher_gets_a_gpu_for_each_process(plan_slots):
    assert plan_slots(requirements=GpuRequirements(2)).gpus == ("3,5", "GPU-ab,7")
    assert plan_slots(requirements=GpuRequirements(float("inf"))).gpus == ("3,5,GPU-ab,7",)
    assert plan_slots(requirements=GpuRequirements(2), gpus_per_trial=1).gpus == GPU_IDS


def test_no_trial_gets_two_mig_slices(plan_slots, monkeypatch, tmp_path):
    install_fake_driver(monkeypatch, tmp_path, [{"uuid": "GPU-a", "mig_uuids": ["MIG-a", "MIG-b"]}])
    assert plan_slots(workers=1).gpus[0] == "MIG-a"
    assert plan_slots(requirements=GpuRequirements(2, "it has a launcher")).gpus == ("MIG-a", "MIG-b")
    with pytest.raises(UsageError, match="cannot use two MIG slices"):
        plan_slots(gpus_per_trial=2)


def test_unmonitored_gpus_run_one_trial_each(plan_slots):
    allocation = plan_slots()
    assert "driver could not be queried" in allocation.warning
    assert allocation.worker_count == 4
    assert allocation.thread_count == 4
    assert allocation.gpus == GPU_IDS


def test_explicit_worker_count_distributes_gpus(plan_slots):
    assert get_device_variables(plan_slots(workers=1), "CUDA_VISIBLE_DEVICES") == ["3"]
    assert get_device_variables(plan_slots(workers=2), "CUDA_VISIBLE_DEVICES") == ["3", "5"]
    assert plan_slots(workers=4).gpus == GPU_IDS
    assert get_device_variables(plan_slots(workers=6), "CUDA_VISIBLE_DEVICES") == [*GPU_IDS, "3", "5"]
    assert "Up to 2 trials share" in plan_slots(workers=6).warning
    assert len(plan_slots(workers=99).build_environments()) == 99


def test_amd_gpus_use_hip_variable(plan_slots, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,6")
    assert get_device_variables(plan_slots(), "HIP_VISIBLE_DEVICES") == ["4", "6"]
    assert get_device_variables(plan_slots(gpus_per_trial=0), "HIP_VISIBLE_DEVICES")[0] == "-1"


def test_inherited_thread_limit_is_capped(monkeypatch):
    monkeypatch.setenv("MKL_NUM_THREADS", "64")
    assert slots.build_thread_environment(4)["MKL_NUM_THREADS"] == "4"


@pytest.mark.parametrize(
    ("slurm_variables", "core_count"),
    [({"CPUS_ON_NODE": 8, "CPUS_PER_TASK": 2}, 8), ({"CPUS_ON_NODE": 8, "CPUS_PER_TASK": 2, "STEP_ID": 0}, 2)],
)
def test_slurm_allocation_limits_cores(project, monkeypatch, slurm_variables, core_count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    for name, value in slurm_variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert slots.count_usable_cores(project.path) == core_count


@pytest.mark.parametrize(
    ("cgroup_files", "core_count"),
    [
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "350000 100000"}, 3),
        ({"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cgroup_quota_limits_cores(project, monkeypatch, cgroup_files, core_count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    for name, text in cgroup_files.items():
        project.write_file(name, text)
    membership_path = project.write_file("membership", "0::/job/step\n")
    assert slots.count_usable_cores(project.path, membership_path) == core_count


@pytest.mark.extended
def test_cpu_affinity_limits_workers(project):
    def restrict_to_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    project.write_experiment(QUADRATIC_SOURCE, resources={})
    assert "with 1 worker," in project.run_cli("run", "hpo.yaml", preexec_fn=restrict_to_one_core).stderr
