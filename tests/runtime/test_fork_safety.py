"""A fork server never keeps a GPU context, since its children could not use the GPU."""

import pytest
import torch

from helpers.forking import run_script
from helpers.inspection import get_values
from hpo_cli.runtime import fork_safety

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_open_compute_device_is_a_hazard(monkeypatch):
    monkeypatch.setattr(fork_safety, "list_descriptors", lambda: {9: "/dev/nvidia-uvm"})
    assert fork_safety.find_fork_hazard({9}) == "initializes the GPU"


def test_preloaded_import_checks_for_gpu_without_cuda(project, install):
    install(library="import os\nUSES_NVML = os.getenv('PYTORCH_NVML_BASED_CUDA_CHECK')")
    source = "import library, os\nprint('loss', library.USES_NVML + os.getenv('PYTORCH_NVML_BASED_CUDA_CHECK', '0'))"
    assert get_values(run_script(project, source)) == [10, 10, 10]


@requires_gpu
@pytest.mark.parametrize(
    ("statement", "is_shared"), [("torch.cuda.is_available()", 1), ("torch.ones(1, device='cuda')", 0)]
)
def test_function_uses_gpu_whatever_its_module_did(project, statement, is_shared):
    source = f"""
        import os, torch
        {statement}
        IMPORTING_PID = os.getpid()
        def objective(params):
            return torch.tensor(int(IMPORTING_PID != os.getpid()), device="cuda")
    """
    result = project.run_experiment(source, training={"max_trials": 2})
    assert get_values(result) == [is_shared] * 2
