"""A process that terminates a runner's workers if the runner dies without doing so, as after `kill -9`.

It then restores the files that their trials had replaced.

The runner writes `PID WORKER_ID` to standard input when a worker starts, and `PID` when it has
exited, and `close` before it ends normally. The pipe closes however the runner ends.
A parent-death signal would miss grandchildren, and a thread in the worker could be starved by the GIL.
"""

import os
import signal
import sys

from hpo_cli.core.diagnostic_log import log_diagnostic


def main() -> None:
    if os.fork():  # Detach from the runner, because Ray kills an actor's children along with it.
        os._exit(0)
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    worker_id_by_pid: dict[int, str] = {}
    for line in sys.stdin:
        if line == "close\n":
            return
        pid, _, worker_id = line.strip().partition(" ")
        if worker_id:
            worker_id_by_pid[int(pid)] = worker_id
        else:
            del worker_id_by_pid[int(pid)]
    from hpo_cli.tracking.registry import recover_workspaces
    from hpo_cli.worker.processes import terminate_workers

    log_diagnostic(f"the runner died; terminating workers {sorted(worker_id_by_pid)}")
    terminate_workers(set(worker_id_by_pid.values()), worker_id_by_pid.keys())
    recover_workspaces()


if __name__ == "__main__":
    main()
