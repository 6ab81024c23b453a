"""The Ray backend on a real two-node cluster. `make test-ray` runs this in a network with only loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest

from helpers.clusters import find_recipe_script, require_network_isolation
from helpers.commands import COMMAND_TRIAL, assert_values_equal_param
from helpers.hardware import GPU_SOURCE, install_fake_driver
from helpers.inspection import get_finished_decisions, get_statuses, read_journal
from helpers.project import (
    PBT_MANIFEST,
    QUADRATIC_SOURCE,
    REPOSITORY_ROOT,
    SEARCH_MANIFEST,
    TRAINER_SOURCE,
    get_decisions,
    is_process_alive,
    replace_text,
    wait_until,
)

pytestmark = pytest.mark.ray

HEAD_ADDRESS = "127.0.0.1:6379"
RAY_RESOURCES = {"backend": "ray", "address": HEAD_ADDRESS}
BINARY_GRID = {"engine": "grid", "search_space": {"x": {"values": [0, 1]}}}

# Trials on node 2 block once the file `block` exists, so that one is running when the node is killed.
NODE_NUMBER_SOURCE = """
import os, time

def get_node_number():
    if os.environ["NODE"] == "2" and os.path.exists("block"):
        print(os.getpid(), file=open("pids", "a"))
        time.sleep(600)
    time.sleep(0.05)
    return int(os.environ["NODE"])
"""

# A command whose child runs in a new session and ignores SIGTERM.
DETACHED_CHILD_SOURCE = """
import os, subprocess, sys, time
child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
print(os.getpid(), child.pid, sep="\\n", file=open("pids", "a"), flush=True)
time.sleep(600)
"""


@pytest.fixture(scope="module", autouse=True)
def isolated_environment(tmp_path_factory):
    """Require network isolation, and create a token in a temporary home directory with the manual's quick start."""
    require_network_isolation()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("RAY_AUTH_TOKEN", raising=False)
        script = replace_text(find_recipe_script("get-auth-token"), "ray start --head", 'printf %s "$RAY_AUTH_MODE"')
        patch.setenv("RAY_AUTH_MODE", subprocess.check_output(["sh", "-ec", script], text=True))
        yield


@contextlib.contextmanager
def start_node(node_number, *options, command_prefix=(), **variables):
    """Start a Ray node with extra environment `variables`, and yield a function that kills all of its processes."""
    command = [
        *command_prefix,
        "ray",
        "start",
        "--block",
        "--node-ip-address=127.0.0.1",
        "--num-cpus=1",
        "--object-store-memory=80000000",
        *options,
    ]
    environment = os.environ | {
        "NODE": str(node_number),
        "PYTHONUNBUFFERED": "1",
        "RAY_health_check_period_ms": "1000",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # Without it, the node refuses to join; its address is explicit.
    }
    with tempfile.TemporaryFile() as log_file:
        process = subprocess.Popen(command, env=environment | variables, stdout=log_file, stderr=log_file)

        def read_log():
            return os.pread(log_file.fileno(), 99_999, 0).decode(errors="replace")

        def kill_node():
            if process.poll() is None:
                root = psutil.Process(process.pid)
                kill_processes([root, *root.children(recursive=True)])
                process.wait()

        try:
            wait_until(lambda: process.poll() is not None or "block forever" in read_log(), 120)
            assert process.poll() is None, read_log()
            yield kill_node
            if node_number > 1 and process.poll() is None:
                stop_raylet(process)
        finally:
            kill_node()


def start_second_node(*options, **node_options):
    return start_node(2, f"--address={HEAD_ADDRESS}", *options, **node_options)


def kill_processes(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def stop_raylet(node_process):
    """Stop a node gracefully, so that the head deregisters it before the next test."""
    (raylet,) = [child for child in psutil.Process(node_process.pid).children() if child.name() == "raylet"]
    descendants = raylet.children(recursive=True)
    raylet.terminate()
    wait_until(lambda: not is_process_alive(raylet.pid))
    kill_processes(descendants)


@pytest.fixture(scope="module")
def head_node():
    temp_directory = tempfile.mkdtemp(prefix="ray")  # A short path, since it holds sockets.
    options = ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
    with start_node(1, *options, f"--temp-dir={temp_directory}"):
        yield
    shutil.rmtree(temp_directory, ignore_errors=True)


def run_with_node_failure(project, source, base, **sections):
    """Kill the second node during a trial, check that no result is lost, and return the run's result."""
    project.write_experiment(NODE_NUMBER_SOURCE + source, base, resources=RAY_RESOURCES | {"workers": 2}, **sections)

    def has_result_from_second_node():
        return (project.path / "run/journal.jsonl").exists() and b'"node":2' in read_journal(project)

    with start_second_node() as kill_node:
        runner = project.start_cli()
        wait_until(lambda: runner.poll() is not None or has_result_from_second_node(), 120)
        assert runner.poll() is None, runner.communicate()
        project.write_file("block", "")
        (blocked_pid,) = project.wait_for_pids(1)
        decisions_before = get_finished_decisions(project.load_result())
        kill_node()
    output = runner.communicate(timeout=120)
    result = project.load_result()
    assert runner.returncode == 0, output
    assert not is_process_alive(blocked_pid), output
    assert all(decision in get_decisions(result) for decision in decisions_before)
    assert b'"event":"retry"' in read_journal(project)
    assert {trial.metrics["node"] for trial in result.trials} == {1, 2}
    return result


# This must stay first: it needs the module's head node not to have started.
def test_missing_cluster_is_not_started(project):
    project.write_experiment(QUADRATIC_SOURCE, resources={"backend": "ray"})
    environment = os.environ | {"RAY_TMPDIR": str(project.path)}
    assert "ray start --head" in project.run_cli("run", "hpo.yaml", exit_code=2, env=environment).stderr
    assert not (project.path / "runs").exists()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", 6379))


def test_search_survives_node_failure(project, head_node):
    source = """
def objective(params):
    for step in range(1, 10):
        yield {"loss": params["x"] + 1 / step, "node": get_node_number()}
"""
    result = run_with_node_failure(
        project, source, SEARCH_MANIFEST, engine="tpe", early_stopping="asha", training={"max_trials": 60}
    )
    assert len(result.trials) == 60
    assert set(get_statuses(result)) == {"completed", "stopped"}


@pytest.mark.slow
def test_pbt_matches_local_despite_node_failure(project, head_node):
    source = replace_text(TRAINER_SOURCE, '"intervals"', '"node": get_node_number(), "intervals"')
    sections = {"selection_strategy": "multi_frequency", "training": {"pop_size": 8, "max_steps": 16, "evo_steps": 1}}
    ray_result = run_with_node_failure(project, source, PBT_MANIFEST, **sections)
    local_result = project.run_experiment(TRAINER_SOURCE, PBT_MANIFEST, run_directory="local", **sections)
    assert get_decisions(ray_result) == get_decisions(local_result)
    assert ray_result.best.test == local_result.best.test
    project.write_file("train.py", NODE_NUMBER_SOURCE + source)
    assert "the same as the recorded" in project.run_cli("replay", "run").stdout


def test_files_are_tracked_across_nodes(project, head_node):
    source = """
        import os, time
        from pathlib import Path
        def objective(params):
            path = Path("last.pt")
            value = float(path.read_text()) if path.exists() else params["x"] + float(Path("offset.csv").read_text())
            path.write_text(str(value))
            os.system(f"echo {value} > model.pt")
            time.sleep(0.3)
            return {"loss": float(Path("model.pt").read_text()), "node": int(os.environ["NODE"])}
    """
    project.write_file("model.pt", "original")
    project.write_file("offset.csv", "0")
    # Each node has its own state directory, as machines without a shared home do.
    with start_second_node(XDG_STATE_HOME=str(project.path / "node-2-state")):
        result = project.run_experiment(source, resources=RAY_RESOURCES | {"workers": 2})
    assert_values_equal_param(result, "x")
    assert {trial.metrics["node"] for trial in result.trials} == {1, 2}
    assert (project.path / "model.pt").read_text() == "original"

    project.write_file("offset.csv", "1")
    project.run_cli("run", "run")
    assert project.load_result().best.value >= 1


def test_crashed_trial_is_not_retried(project, head_node):
    source = """
        import os
        def objective(params):
            print(file=open("calls", "a"))
            return 1 if params["x"] else os._exit(5)
    """
    result = project.run_experiment(source, resources=RAY_RESOURCES, **BINARY_GRID)
    assert [trial.error for trial in result.trials] == ["exited with code 5", None]
    assert (project.path / "calls").read_text() == "\n\n"


def test_node_without_run_directory_is_reported(project, head_node):
    project.write_experiment(QUADRATIC_SOURCE, resources=RAY_RESOURCES)
    hide_project = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(project.path)]
    with start_second_node(command_prefix=hide_project):
        assert "put them on a shared disk" in project.run_cli("run", "hpo.yaml", exit_code=2).stderr


@pytest.mark.parametrize("token_variables", [{}, {"RAY_AUTH_TOKEN": "wrong"}], ids=["missing", "wrong"])
def test_authentication_error_names_token_file(project, head_node, token_variables):
    project.write_experiment(QUADRATIC_SOURCE, resources=RAY_RESOURCES)
    environment = os.environ | {"HOME": str(project.path)} | token_variables
    error = project.run_cli("run", "hpo.yaml", exit_code=2, env=environment).stderr
    assert "copy ~/.ray/auth_token from the head" in error


@pytest.mark.slow
def test_memory_monitor_kill_fails_trial(project, head_node):
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_used_memory

    source = """
        import time
        def objective(params):
            print(file=open("calls", "a"))
            buffers = []
            for _ in range(60 * params["x"]):
                time.sleep(0.1)
                buffers.append(b"x" * 10**8)
            return len(buffers)
    """
    threshold = (get_used_memory() + 2.5e9) / get_system_memory()
    with start_second_node("--num-cpus=2", RAY_memory_usage_threshold=str(threshold)):
        result = project.run_experiment(source, resources=RAY_RESOURCES | {"cpus_per_trial": 2}, **BINARY_GRID)
    assert get_statuses(result) == ["completed", "failed"]
    assert result.trials[1].error.startswith("out of memory")
    assert (project.path / "calls").read_text() == "\n\n"


def test_repeatedly_lost_trial_fails(project, head_node):
    source = """
        import psutil, time
        def objective(params):
            print(file=open("calls", "a"))
            if params["x"]:
                next(parent for parent in psutil.Process().parents() if parent.name().startswith("ray::")).kill()
                time.sleep(600)
            return 1
    """
    trials = project.run_experiment(source, resources=RAY_RESOURCES, **BINARY_GRID).trials
    assert trials[0].status == "completed"
    assert "lost 3 times" in trials[1].error
    assert (project.path / "calls").read_text() == "\n" * 4


def test_cancellation_terminates_process_tree(project, head_node):
    project.write_experiment(DETACHED_CHILD_SOURCE, trial=COMMAND_TRIAL, resources=RAY_RESOURCES)
    runner = project.start_cli()
    first_trial_pids = project.wait_for_pids(2)
    project.run_cli("stop", "run", "--trial", 0)
    project.wait_for_pids(4)
    assert not any(map(is_process_alive, first_trial_pids))
    assert project.load_result().trials[0].status == "stopped"

    project.run_cli("stop", "run")
    runner.wait(60)
    assert not any(map(is_process_alive, project.wait_for_pids(4)))


@pytest.mark.parametrize("stop_cause", ["SIGINT", "SIGKILL", pytest.param("max_time", marks=pytest.mark.slow)])
def test_no_process_outlives_run(project, head_node, stop_cause):
    training = {"max_time": 10} if stop_cause == "max_time" else SEARCH_MANIFEST["training"]
    project.write_experiment(DETACHED_CHILD_SOURCE, trial=COMMAND_TRIAL, resources=RAY_RESOURCES, training=training)
    runner = project.start_cli()
    pids = project.wait_for_pids(2)
    if stop_cause != "max_time":
        runner.send_signal(signal.Signals[stop_cause])
    runner.wait(60)
    timeout_seconds = 30 if stop_cause == "SIGKILL" else 0
    wait_until(lambda: not any(map(is_process_alive, pids)), timeout_seconds)


@pytest.mark.slow
def test_trial_sees_only_assigned_gpu(project, head_node, tmp_path_factory):
    """The node declares GPUs that it does not have. Each trial waits until every worker has started one."""

    def collect_visible_devices(worker_count, **resources):
        directory = tmp_path_factory.mktemp("devices")
        source = f"""
            import os, time
            def objective(params):
                if len(os.listdir("{directory}")) < {worker_count}:
                    os.mkdir(f"{directory}/{{os.getpid()}}-{{os.environ['CUDA_VISIBLE_DEVICES']}}.lock")
                while len(os.listdir("{directory}")) < {worker_count}: time.sleep(0.01)
                return 1
        """
        project.run_experiment(source, run_directory=f"run-{worker_count}", resources=RAY_RESOURCES | resources)
        return sorted(path.stem.partition("-")[2] for path in directory.iterdir())

    with start_second_node("--num-cpus=4", "--num-gpus=2", CUDA_VISIBLE_DEVICES="0,1"):
        assert collect_visible_devices(2) == ["0", "1"]
        assert "as many trials as raise its throughput" in project.last_process.stderr
        assert collect_visible_devices(4, workers=4) == ["0", "0", "1", "1"]
        assert collect_visible_devices(3, workers=3, gpus_per_trial=0) == ["", "", ""]


@pytest.mark.slow
def test_trials_are_packed_and_rerun_alone(project, head_node, monkeypatch, tmp_path_factory):
    """Only the first trial has the GPU to itself. Once another joins it, it runs out of memory."""
    source = f"""{GPU_SOURCE}
def objective(params):
    with use_gpu():
        is_first_attempt = is_first_trial() and "TF_FORCE_GPU_ALLOW_GROWTH" in os.environ
        for _ in range(300 if is_first_attempt else 10):
            yield {{"loss": 1}}
            time.sleep(0.1)
            if is_first_attempt and wait_for_neighbor(0):
                raise MemoryError("CUDA out of memory")
"""
    install_fake_driver(monkeypatch, tmp_path_factory.mktemp("driver"), [{"uuid": "GPU-a"}])
    trial = {"function": "train.py:objective", "timeout": 60}
    with start_second_node("--num-cpus=2", "--num-gpus=1", CUDA_VISIBLE_DEVICES="0"):
        result = project.run_experiment(source, trial=trial, training={"max_trials": 3}, resources=RAY_RESOURCES)
    assert set(get_statuses(result)) == {"completed"}
    assert read_journal(project).count(b'"event":"retry"') == 1
    assert "GPU 0 (Fake GPU): up to 2 trials at a time" in project.last_process.stdout


def compute_mean_interval_ms(timestamps):
    """Return the mean interval over the later half of `timestamps`, which excludes startup."""
    later_half = sorted(timestamps)[len(timestamps) // 2 :]
    return 1000 * (later_half[-1] - later_half[0]) / (len(later_half) - 1)


@pytest.mark.slow
def test_trial_overhead_compared_with_ray_tune(project, head_node, capsys):
    """Print the time per empty trial of hpo and of Ray Tune, on the same two nodes."""
    source = "import time\ndef objective(params): return {'loss': params['x'], 'time': time.time()}"
    tune_script = REPOSITORY_ROOT / "benchmarks/peers/ray_search.py"
    with start_second_node():
        result = project.run_experiment(source, resources=RAY_RESOURCES | {"workers": 2}, training={"max_trials": 500})
        tune_output = subprocess.check_output(
            [sys.executable, tune_script, HEAD_ADDRESS, project.path / "tune", "60"], text=True
        )
    hpo_timestamps = [trial.metrics["time"] for trial in result.trials]
    tune_timestamps = [float(text) for text in tune_output.splitlines()[-1].split()]
    assert len(hpo_timestamps) == 500
    assert len(tune_timestamps) == 60

    hpo_ms = compute_mean_interval_ms(hpo_timestamps)
    tune_ms = compute_mean_interval_ms(tune_timestamps)
    with capsys.disabled():
        print(f"\nA trial on Ray costs {hpo_ms:.1f} ms with hpo, and {tune_ms:.1f} ms with Ray Tune.")


@pytest.mark.slow
def test_pickled_callable_runs_on_the_cluster(project, head_node):
    source = f"""
        import hpo_cli, numpy
        data = numpy.ones(100_000)
        sections = {{"trial": {{"function": lambda params: data.sum()}}, "resources": {RAY_RESOURCES!r}}}
        hpo_cli.run({SEARCH_MANIFEST!r} | sections, "run")
    """
    subprocess.run([sys.executable, project.write_file("tune.py", source)], cwd=project.path, check=True, timeout=300)
    assert {trial.value for trial in project.load_result().trials} == {100_000}
