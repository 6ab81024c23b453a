"""The manual's job scripts on a real Slurm. `make test-slurm` runs this in a network with only loopback."""

import contextlib
import getpass
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from helpers.clusters import find_recipe_script, require_network_isolation
from helpers.inspection import get_statuses
from helpers.project import get_decisions, is_process_alive, replace_text, wait_until
from hpo_cli.worker.processes import terminate_workers

pytestmark = pytest.mark.slurm

# As at many sites, jobs are not confined to their cores, and node names differ from host names.
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}
SlurmctldPidFile={directory}/controller.pid
SlurmdSpoolDir={directory}/%n
SlurmdPidFile={directory}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
NodeName=first NodeHostname={host} NodeAddr=127.0.0.1 Port=6821 CPUs=2
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port=6822 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
# Trial 3 blocks if the file `block` exists when it starts.
BLOCKING_SOURCE = """
import os, time

def objective(params):
    if os.path.exists("block") and os.environ["HPO_TRIAL_DIR"].endswith("/3"):
        print(os.getpid(), file=open("pids", "a"), flush=True)
        time.sleep(600)
    return {"loss": params["x"], "threads": int(os.environ["OMP_NUM_THREADS"])}
"""


def capture_output(*command, **options):
    return subprocess.check_output(command, text=True, **options).strip()


@pytest.fixture(scope="module")
def slurm_cluster():
    require_network_isolation()
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
        pytest.fail("needs Slurm and munge; on Debian, `apt-get install slurm-wlm`")
    # Slurm resolves addresses with AI_ADDRCONFIG, which finds none while 127.0.0.1 is the only one.
    subprocess.run(["ip", "address", "replace", "127.0.0.2/8", "dev", "lo"], check=True)
    with contextlib.ExitStack() as stack:
        # A short path, since it holds sockets.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        directory.chmod(0o755)
        host = socket.gethostname().partition(".")[0]
        config_path = directory / "slurm.conf"
        config_path.write_text(SLURM_CONFIG.format(host=host, user=getpass.getuser(), directory=directory))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(config_path))
        patch.setenv("RAY_TMPDIR", str(directory))
        # Every process started from here on inherits this id, so teardown finds it even if it detaches.
        worker_id = os.urandom(8).hex()
        patch.setenv("HPO_WORKER", worker_id)
        stack.callback(terminate_workers, {worker_id}, ())

        def start_daemon(*command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)

        subprocess.run(["mungekey", "--create", f"--keyfile={directory}/munge.key"], check=True)
        file_options = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", f"--socket={directory}/munge.socket", *file_options)
        wait_until((directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        for node_name in ("first", "second"):
            start_daemon("slurmd", "-D", "-N", node_name)
        wait_until(lambda: capture_output("sinfo", "--noheader", "--format=%D %T") == "2 idle", 60)
        yield
        subprocess.run(["scancel", "--partition=all"], check=True)
        wait_until(lambda: not capture_output("squeue", "--noheader"), 60)


def write_job_script(project, search_text, **option_values):
    """Write the manual's script that contains `search_text`, scaled to nodes with two cores and no GPU."""
    script = replace_text(find_recipe_script(search_text), " --gpus-per-node=4", "")
    for option, value in option_values.items():
        script, replacement_count = re.subn(rf"(--{option.replace('_', '-')}[= ])\d+", rf"\g<1>{value}", script)
        assert replacement_count == 1
    project.write_file("tune.sh", script)


def shorten_time_limit(job_id):
    subprocess.run(["scontrol", "update", f"JobId={job_id}", "EndTime=now+1"], check=True)


def wait_for_final_state(job_id):
    wait_until(lambda: not capture_output("squeue", "--noheader", f"--jobs={job_id}"), 180)
    return re.search(r"JobState=(\w+)", capture_output("scontrol", "show", "job", job_id))[1]


def test_next_job_continues_after_time_limit(project, slurm_cluster):
    write_job_script(project, "--nodes=1 ", cpus_per_task=1)
    project.write_experiment(BLOCKING_SOURCE, resources={})
    block_marker = project.write_file("block", "")
    job_ids = re.findall(r"\d+", capture_output("sh", "-c", find_recipe_script("singleton"), cwd=project.path))
    (blocked_pid,) = project.wait_for_pids(1)
    block_marker.unlink()
    shorten_time_limit(job_ids[0])
    assert [wait_for_final_state(job_id) for job_id in job_ids] == ["TIMEOUT", "COMPLETED", "COMPLETED"]

    log = (project.path / f"slurm-{job_ids[0]}.out").read_text()
    assert "stopped by SIGTERM" in log
    assert "with 1 worker," in log
    assert not is_process_alive(blocked_pid)
    result = project.load_result("runs/sweep")
    assert {trial.metrics["threads"] for trial in result.trials} == {1}
    assert get_decisions(result) == get_decisions(project.run_experiment(BLOCKING_SOURCE))


def test_ray_job_spans_nodes_and_continues(project, slurm_cluster, monkeypatch):
    write_job_script(project, "srun", nodes=2, cpus_per_task=1, workers=2)
    # On a real cluster, each node has its own address and enough memory for Ray's default object store.
    ray_options = "--node-ip-address=127.0.0.1 --object-store-memory=80000000"
    ray_wrapper = f'RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 exec {shutil.which("ray")} "$@" {ray_options}'
    project.write_file("bin/ray", f"#!/bin/sh\n{ray_wrapper}").chmod(0o755)
    project.write_file("bin/hostname", "#!/bin/sh\necho 127.0.0.1").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.path}/bin:{os.environ['PATH']}")
    # Trials wait for each other through the run directory, since a log elsewhere would be isolated.
    source = """
        import os, time
        def objective(params):
            print(os.environ["SLURMD_NODENAME"], file=open("runs/sweep/nodes.log", "a"), flush=True)
            while len(set(open("runs/sweep/nodes.log"))) < 2: time.sleep(0.05)
            if os.path.exists("block") and int(os.path.basename(os.environ["HPO_TRIAL_DIR"])) > 1:
                print(os.getpid(), file=open("pids", "a"), flush=True)
                time.sleep(600)
            return params["x"]
    """
    project.write_experiment(source)
    block_marker = project.write_file("block", "")
    first_job_id = capture_output("sbatch", "--parsable", "tune.sh", cwd=project.path)
    wait_until((project.path / "pids").exists, 120)
    blocked_pids = project.wait_for_pids(2)
    shorten_time_limit(first_job_id)
    assert wait_for_final_state(first_job_id) == "TIMEOUT"
    wait_until(lambda: not any(map(is_process_alive, blocked_pids)))

    block_marker.unlink()
    second_job_id = capture_output("sbatch", "--parsable", "tune.sh", cwd=project.path)
    log_path = project.path / f"slurm-{second_job_id}.out"
    assert wait_for_final_state(second_job_id) == "COMPLETED", log_path.read_text()
    assert set((project.path / "runs/sweep/nodes.log").read_text().split()) == {"first", "second"}
    assert get_statuses(project.load_result("runs/sweep")) == ["completed"] * 6
