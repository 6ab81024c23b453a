"""The runtime records each way in which a script can learn its GPU's free memory."""

import ctypes
import subprocess

import pytest
import torch

from hpo_cli.runtime import gpu_memory


@pytest.fixture
def list_markers(monkeypatch, tmp_path):
    """Patch torch and subprocess for one test, and provide a function that lists the markers in the trial directory."""
    monkeypatch.setenv("HPO_TRIAL_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda.memory, "mem_get_info", lambda: (1, 2))
    for owner in (torch.cuda.OutOfMemoryError, subprocess.Popen):
        monkeypatch.setattr(owner, "__init__", owner.__init__)  # This restores the original after the test.
    modules = {"torch.cuda.memory": torch.cuda.memory, "torch.cuda": torch.cuda, "subprocess": subprocess}
    monkeypatch.setattr(gpu_memory, "call_after_import", lambda name, patch: name in modules and patch(modules[name]))
    gpu_memory.install_gpu_memory_patches()
    return lambda: [path.name for path in tmp_path.iterdir()]


def test_query_is_recorded(list_markers):
    assert torch.cuda.memory.mem_get_info() == (1, 2)
    assert list_markers() == [gpu_memory.QUERY_MARKER_NAME]


def test_error_from_native_code_is_recorded(list_markers):
    with pytest.raises(torch.cuda.OutOfMemoryError, match="no memory"):
        ctypes.pythonapi.PyErr_SetString(ctypes.py_object(torch.cuda.OutOfMemoryError), b"no memory")
    assert list_markers() == [gpu_memory.EXHAUSTION_MARKER_NAME]


@pytest.mark.parametrize("is_captured", [True, False])
def test_nvidia_smi_is_recorded_if_its_output_is_read(list_markers, is_captured):
    subprocess.run(["true", "nvidia-smi"], capture_output=is_captured, check=True)
    assert bool(list_markers()) == is_captured
