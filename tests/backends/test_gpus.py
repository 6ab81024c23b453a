"""Listing the visible GPUs, from a fake driver and the environment."""

import pytest

from helpers.hardware import install_fake_driver
from hpo_cli.backends.gpus import find_visible_gpus

pytestmark = pytest.mark.quick

TWO_GPUS = [{"uuid": "GPU-aa11"}, {"uuid": "GPU-bb22"}]
TWO_GPUS_WITH_MIG = [{"uuid": "GPU-aa11"}, {"uuid": "GPU-bb22", "mig_uuids": ["MIG-c1", "MIG-c2"]}]
NO_DRIVER = "NVMLError_LibraryNotFound"
BROKEN_DRIVER = "Driver/library version mismatch"


@pytest.fixture
def find_gpus(monkeypatch, tmp_path):
    """Return a function that finds the GPUs among `devices`, with a `*_VISIBLE_DEVICES` variable for each keyword."""

    def find_with_driver(devices, **visible_devices):
        install_fake_driver(monkeypatch, tmp_path, devices)
        for prefix, value in visible_devices.items():
            monkeypatch.setenv(f"{prefix}_VISIBLE_DEVICES", value)
        return find_visible_gpus()

    return find_with_driver


@pytest.mark.parametrize(
    ("devices", "visible_devices", "expected"),
    [
        (TWO_GPUS, {}, ["0", "1"]),
        (TWO_GPUS, {"CUDA": "1,2,0"}, ["1"]),
        (TWO_GPUS, {"CUDA": ""}, []),
        ([{"is_forbidden": True}, *TWO_GPUS], {}, ["0", "1"]),
        (TWO_GPUS_WITH_MIG, {}, ["GPU-aa11", "MIG-c1", "MIG-c2"]),
        (TWO_GPUS_WITH_MIG, {"CUDA": "1"}, ["MIG-c1", "MIG-c2"]),
        (TWO_GPUS_WITH_MIG, {"CUDA": "GPU-bb"}, ["MIG-c1", "MIG-c2"]),
        (TWO_GPUS_WITH_MIG, {"CUDA": "MIG-c2"}, ["MIG-c2"]),
        ([], {"CUDA": "0"}, []),
        (NO_DRIVER, {}, []),
        (NO_DRIVER, {"CUDA": "2,3"}, ["2", "3"]),
        (BROKEN_DRIVER, {"CUDA": "2,3"}, ["2", "3"]),
        (NO_DRIVER, {"HIP": "4,6", "CUDA": "0"}, ["4", "6"]),
        (NO_DRIVER, {"ROCR": "4,6"}, ["0", "1"]),
    ],
)
def test_visible_gpus_follow_driver_and_environment(find_gpus, devices, visible_devices, expected):
    assert list(find_gpus(devices, **visible_devices).device_ids) == expected


def test_driver_failure_is_reported(find_gpus):
    assert "(Driver/library version mismatch), so the GPUs are those in" in find_gpus(BROKEN_DRIVER, CUDA="2").warning
    assert "so no GPU is assigned" in find_gpus(BROKEN_DRIVER).warning
    assert find_gpus(NO_DRIVER).warning is None


def test_exclusive_compute_mode_prevents_packing_unless_mps_runs(find_gpus, tmp_path):
    exclusive_gpus = [{"uuid": "GPU-aa11", "compute_mode": 3}]
    assert "compute mode" in find_gpus(exclusive_gpus).exclusive_reason
    (tmp_path / "control").touch()
    assert find_gpus(exclusive_gpus).exclusive_reason is None
