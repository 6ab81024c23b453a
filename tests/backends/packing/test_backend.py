"""Whole runs with real processes on a fake driver, whose GPU memory the trials claim by creating a directory."""

import pytest

from helpers.hardware import GPU_SOURCE, install_fake_driver
from helpers.inspection import get_statuses, read_journal
from hpo_cli.backends.slots import count_usable_cores

SHARING_SOURCE = (
    GPU_SOURCE
    + """
def objective(params):
    with use_gpu():
        for _ in range(200 if is_first_trial() else 3):
            yield {"loss": params["x"]}
            if wait_for_neighbor(0.1):
                break
"""
)


@pytest.fixture
def run_on_fake_gpus(project, monkeypatch, tmp_path_factory):
    """Return a function that runs `source` on GPUs with `uuids`, in a new interpreter, and returns its result."""

    def run_experiment(source, uuids=("GPU-a",), run_directory="run", **sections):
        install_fake_driver(monkeypatch, tmp_path_factory.mktemp("driver"), [{"uuid": uuid} for uuid in uuids])
        project.write_experiment(source, **sections)
        project.last_process = project.run_cli("run", "hpo.yaml", "--run-dir", run_directory, use_subprocess=True)
        return project.load_result(run_directory)

    return run_experiment


@pytest.mark.skipif(count_usable_cores() < 2, reason="needs a core for each of two trials")
@pytest.mark.slow
def test_default_run_packs_trials_and_repeats(project, run_on_fake_gpus):
    sections = {"engine": "tpe", "reproducible": True, "training": {"max_trials": 10}, "resources": {}}
    result = run_on_fake_gpus(SHARING_SOURCE, **sections)
    assert "as many trials as raise its throughput, up to 2" in project.last_process.stderr
    assert "GPU 0 (Fake GPU): up to 2 trials at a time" in project.last_process.stdout
    assert "GPU 0 (Fake GPU): up to 2 trials at a time" in project.run_cli("watch", "run").stdout

    instant_source = "def objective(params):\n    return {'loss': params['x']}"
    unpacked_result = run_on_fake_gpus(instant_source, run_directory="unpacked", **sections)
    assert [trial.params for trial in result.trials] == [trial.params for trial in unpacked_result.trials]


@pytest.mark.parametrize(
    "reaction",
    [
        "raise MemoryError('CUDA out of memory')",
        "print('CUDA out of memory'); return {'loss': 99}",
        "import torch.cuda; torch.cuda.OutOfMemoryError(); return {'loss': 99}",
    ],
    ids=["raised", "printed", "caught silently"],
)
@pytest.mark.extended
def test_trial_that_runs_out_of_memory_beside_another_reruns_alone(project, run_on_fake_gpus, reaction):
    project.write_file("torch/__init__.py", "")
    project.write_file("torch/cuda.py", "class OutOfMemoryError(RuntimeError): pass")
    source = f"""{GPU_SOURCE}
def objective(params):
    is_preallocating = "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
    with use_gpu():
        if wait_for_neighbor(0.2 if is_preallocating else 20):
            time.sleep(0.5)
            {reaction}
        return {{"loss": params["x"], "is_preallocating": is_preallocating + 0}}
"""
    result = run_on_fake_gpus(source, training={"max_trials": 2}, resources={"workers": 2})
    assert [trial.value for trial in result.trials] == [trial.params["x"] for trial in result.trials]
    assert [trial.metrics["is_preallocating"] for trial in result.trials] == [1, 1]
    assert read_journal(project).count(b'"event":"retry"') == 2


@pytest.mark.skipif(count_usable_cores() < 2, reason="needs a core for each of two trials")
@pytest.mark.extended
def test_memory_query_at_import_stops_packing(project, run_on_fake_gpus):
    source = """
        import pynvml
        FREE_BYTES = pynvml.nvmlDeviceGetMemoryInfo({"uuid": "GPU-a"}).free
        def objective(params): return {"loss": FREE_BYTES}
    """
    run_on_fake_gpus(source, training={"max_trials": 2}, resources={})
    assert "the script adapts to its GPU's free memory" in project.last_process.stdout


@pytest.mark.slow
def test_timeout_is_extended_while_sharing(project, run_on_fake_gpus):
    source = "import time\ndef objective(params):\n    time.sleep(2.5)\n    return {'loss': 1}"
    trial = {"function": "train.py:objective", "timeout": 2}
    result = run_on_fake_gpus(source, trial=trial, training={"max_trials": 4}, resources={"workers": 4})
    assert set(get_statuses(result)) == {"completed"}


@pytest.mark.slow
def test_trial_on_unassigned_gpu_is_reported(project, run_on_fake_gpus):
    source = f"""{GPU_SOURCE}
def objective(params):
    with use_gpu("GPU-b"):
        time.sleep(2)
    return {{"loss": 1}}
"""
    run_on_fake_gpus(source, uuids=["GPU-a", "GPU-b"], training={"max_trials": 1}, resources={})
    assert "a trial used another GPU than the one assigned to it" in project.last_process.stderr
