"""The packing policy on simulated GPUs. Times are on the simulation's clock."""

from dataclasses import replace

import pytest

from helpers.simulated_gpu import Machine, Workload, simulate_packing
from hpo_cli.runtime.gpu_memory import EXHAUSTION_MARKER_NAME, QUERY_MARKER_NAME

SMALL = Workload(utilization=0.1)
SATURATING = Workload(utilization=1.0, switch_overhead=0.1, startup_seconds=0.5)


def get_varying_seconds(x):
    return 8 * 6**x


def compute_speedup(workload, machine=None, **options):
    """Return the packed run's speed relative to one trial on each GPU, and its result."""
    machine = machine or Machine()
    packed = simulate_packing(workload, machine, **options)
    serial = simulate_packing(workload, replace(machine, slots_per_gpu=1), **options)
    assert packed.statuses == serial.statuses
    return serial.seconds / packed.seconds, packed


@pytest.mark.parametrize(
    ("workload", "machine"),
    [
        (SMALL, Machine()),
        (replace(SMALL, get_seconds=get_varying_seconds), Machine()),
        (replace(SMALL, get_seconds=get_varying_seconds, report_count=1), Machine()),
        (SMALL, Machine(has_process_memory=False)),
        (SMALL, Machine(has_utilization=False)),
        (SMALL, Machine(has_mps=True)),
    ],
    ids=["uniform", "varying", "one report", "container", "MIG", "MPS"],
)
def test_small_model_fills_gpu(workload, machine):
    speedup, _ = compute_speedup(workload, machine)
    assert speedup > 5


def test_first_trial_runs_alone_until_it_is_measured():
    result = simulate_packing(replace(SMALL, startup_seconds=60), trial_count=8)
    assert result.get_max_concurrency(end_time=60) == 1


def test_long_trial_without_reports_is_joined():
    result = simulate_packing(replace(SMALL, report_count=1, get_seconds=lambda x: 100), trial_count=8)
    assert result.get_max_concurrency(end_time=60) == 8


def test_saturating_model_is_not_packed():
    assert simulate_packing(SATURATING, trial_count=10).get_max_concurrency() == 1


@pytest.mark.parametrize(
    ("workload", "machine"),
    [
        (SATURATING, Machine(has_mps=True)),
        (replace(SATURATING, utilization=0.85, switch_overhead=0.25, get_seconds=get_varying_seconds), Machine()),
    ],
    ids=["MPS", "idle time"],
)
def test_policy_backs_off_when_throughput_falls(workload, machine):
    speedup, result = compute_speedup(workload, machine)
    assert result.get_max_concurrency() == 2
    assert speedup > 0.97


def test_policy_backs_off_from_bottleneck_outside_gpu():
    workload = replace(SMALL, max_total_speed=1, switch_overhead=0.2, startup_seconds=0.5)
    assert simulate_packing(workload, trial_count=24).get_max_concurrency(start_time=400, end_time=500) == 1


def test_memory_limits_concurrency():
    result = simulate_packing(replace(SMALL, get_gib=lambda x, progress: 8))
    assert result.get_max_concurrency() == 4
    assert result.lost_count == 0


@pytest.mark.parametrize("has_process_memory", [True, False])
def test_memory_is_predicted_from_parameters(has_process_memory):
    workload = replace(SMALL, get_gib=lambda x, progress: 2 * 16**x)  # The largest trial leaves no room for another.
    speedup, result = compute_speedup(workload, Machine(has_process_memory=has_process_memory))
    assert speedup > 1.4
    assert result.lost_count == 0


@pytest.mark.parametrize("is_adaptive", [True, False])
def test_memory_spike_fails_no_trial(is_adaptive):
    workload = replace(SMALL, get_gib=lambda x, progress: 30 if x > 0.9 and progress > 0.8 else 3)
    result = simulate_packing(workload, is_adaptive=is_adaptive)
    assert result.lost_count > 0
    assert set(result.statuses.values()) == {"completed"}


@pytest.mark.parametrize("marker_name", [QUERY_MARKER_NAME, EXHAUSTION_MARKER_NAME])
def test_script_that_adapts_to_free_memory_is_not_packed(tmp_path, marker_name):
    result = simulate_packing(replace(SMALL, get_marker_name=lambda x: marker_name), trial_count=20, directory=tmp_path)
    assert result.seconds > 20 * SMALL.get_seconds(0)
    assert result.lost_count <= 8


def test_fixed_share_ignores_memory_query(tmp_path):
    workload = replace(SMALL, get_marker_name=lambda x: QUERY_MARKER_NAME)
    assert simulate_packing(workload, is_adaptive=False, directory=tmp_path).lost_count == 0


def test_trial_that_cannot_fit_fails_as_it_would_alone():
    _, result = compute_speedup(replace(SMALL, get_gib=lambda x, progress: 50 if x > 0.8 else 3))
    assert set(result.statuses.values()) == {"completed", "failed"}


def test_policy_yields_memory_to_foreign_process_and_recovers():
    machine = Machine(get_foreign_load=lambda gpu_index, time: (26 if 40 < time < 150 else 0, 0))
    result = simulate_packing(replace(SMALL, get_gib=lambda x, progress: 4), machine, trial_count=50)
    assert set(result.statuses.values()) == {"completed"}
    assert result.get_max_concurrency(start_time=60, end_time=150) <= 3
    assert result.get_max_concurrency(start_time=150) == 8


def test_each_gpu_is_packed_by_its_own_load():
    foreign_loads = [(0, 0), (1, 1.0), (39.5, 0)]
    result = simulate_packing(SMALL, Machine(3, get_foreign_load=lambda gpu_index, time: foreign_loads[gpu_index]))
    assert [result.get_max_concurrency(gpu_index) for gpu_index in range(3)] == [8, 1, 0]


@pytest.mark.parametrize(
    ("workload", "machine"),
    [(replace(SMALL, cores=4), Machine(core_count=12)), (replace(SMALL, host_gib=10), Machine(host_gib=40))],
    ids=["cores", "memory"],
)
def test_host_limits_concurrency(workload, machine):
    assert simulate_packing(workload, machine).get_max_concurrency(start_time=40) == 3


def test_timeout_allows_for_equal_shares():
    workload = replace(SATURATING, switch_overhead=0)
    result = simulate_packing(workload, trial_count=8, timeout=22, is_adaptive=False)
    assert set(result.statuses.values()) == {"completed"}
    assert result.lost_count == 0


def test_timeout_beside_others_is_verified_alone():
    workload = replace(SATURATING, switch_overhead=0.5, get_seconds=lambda x: 30 if x > 0.8 else 20)
    _, result = compute_speedup(workload, trial_count=8, timeout=22, is_adaptive=False)
    assert set(result.statuses.values()) == {"completed", "failed"}


def test_usage_is_summarized():
    (usage,) = simulate_packing(SMALL).backend.get_gpu_usage()
    assert usage.format_statistics().startswith("GPU 0 (Simulated): up to 8 trials at a time, 6")
    assert usage.format_statistics().endswith("% mean load, peak 8.0 of 40 GiB")
