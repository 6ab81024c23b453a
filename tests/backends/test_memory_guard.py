"""`workers: auto` runs no more trials at once than fit in memory."""

import os

import pytest

import hpo_cli
from helpers.hardware import hide_gpus
from helpers.inspection import get_statuses
from hpo_cli.backends import host_memory, slots
from hpo_cli.backends.memory_guard import MemoryGuard

MEGABYTE = 1 << 20


@pytest.fixture
def memory(monkeypatch):
    """Provide the readings that the guard gets, for a test to change."""
    readings = {"available": 1000, "oom_kills": 0}
    monkeypatch.setattr(host_memory, "read_available_bytes", lambda: readings["available"])
    monkeypatch.setattr(host_memory, "read_oom_kill_count", lambda: readings["oom_kills"])
    return readings


@pytest.mark.parametrize(("available", "worker_count", "expected_limit"), [(300, 4, 4), (50, 4, 3), (50, 1, 4)])
def test_limit_falls_only_if_workers_share_scarce_memory(memory, available, worker_count, expected_limit):
    guard = MemoryGuard(4)
    memory["available"] = available
    guard.check_pressure(worker_count)
    assert guard.worker_limit == expected_limit


@pytest.mark.parametrize(("available", "expected_limit"), [(800, 2), (500, 1)])
def test_limit_rises_once_another_worker_would_fit(memory, available, expected_limit):
    guard = MemoryGuard(2)
    memory["available"] = 0
    guard.check_pressure(2)
    memory["available"] = available
    for _ in range(9):
        guard.check_pressure(1)
        guard.record_trial_end()
    assert guard.worker_limit == expected_limit


@pytest.mark.parametrize(("oom_kills", "worker_count", "expected"), [(1, 2, True), (0, 2, False), (1, 1, False)])
def test_kill_is_excused_only_if_shared_memory_ran_out(memory, oom_kills, worker_count, expected):
    guard = MemoryGuard(2)
    memory["oom_kills"] = oom_kills
    assert guard.check_kill(worker_count) is expected


def test_cgroup_limit_counts_page_cache_as_available(tmp_path):
    (tmp_path / "job").mkdir()
    for name, text in {"max": "1000", "current": "900", "stat": "anon 600\nactive_file 100\ninactive_file 200"}.items():
        (tmp_path / f"job/memory.{name}").write_text(text)
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    assert host_memory.read_available_bytes(tmp_path, tmp_path / "cgroup") == 400


@pytest.mark.slow
def test_trials_that_do_not_fit_together_take_turns(project, monkeypatch):
    source = """
        import os, time
        def objective(params):
            data = b"x" * (300 << 20)
            while b"fit in memory" not in open("run/journal.jsonl", "rb").read():
                time.sleep(0.05)
            return params["x"]
    """
    limit_bytes = host_memory.measure_tree_bytes(os.getpid()) + 600 * MEGABYTE
    monkeypatch.setattr(
        host_memory, "read_available_bytes", lambda: limit_bytes - host_memory.measure_tree_bytes(os.getpid())
    )
    monkeypatch.setattr(slots, "count_usable_cores", lambda: 2)
    hide_gpus(monkeypatch, project.path)
    trial = {"function": "train.py:objective", "timeout": 60}
    project.write_experiment(source, trial=trial, resources={}, training={"max_trials": 3})
    with pytest.warns(UserWarning, match="do not all fit in memory"):
        result = hpo_cli.run(project.path / "hpo.yaml", project.path / "run")
    assert get_statuses(result) == ["completed"] * 3
