"""A long-lived worker process: `python -m hpo_cli.worker FD`, where FD is its private pipe to the runner."""

import contextlib
import faulthandler
import os
import signal
import sys
from multiprocessing.connection import Connection

from hpo_cli.core.diagnostic_log import log_diagnostic
from hpo_cli.runtime.channel import wait_for_input
from hpo_cli.worker.execute import JobRunner
from hpo_cli.worker.job import JobOutcome
from hpo_cli.worker.processes import enable_subreaper


def serve_jobs(pipe: Connection, job_runner: JobRunner) -> None:
    """Run each job that arrives on `pipe`, sending back its progress and its outcome."""
    while True:
        with contextlib.closing(job_runner.run_job(pipe.recv())) as messages:
            message = next(messages)
            while not isinstance(message, JobOutcome):
                pipe.send(message)
                should_continue = pipe.recv() if message.awaits_decision else None
                message = messages.send(should_continue)
        pipe.send(message)


def main() -> None:
    log_diagnostic("worker started")  # Opens the log now, so that it is not tracked as a trial's output.
    pipe = Connection(int(sys.argv.pop()))
    os.set_inheritable(pipe.fileno(), False)
    enable_subreaper()
    faulthandler.enable()
    # A shell starts a background job with SIGINT ignored. Trials would inherit that, and could not be interrupted.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The runner sends nothing unasked during a job, so the pipe is readable only if it has been closed.
    job_runner = JobRunner(is_cancelled=lambda: bool(wait_for_input([pipe.fileno()], 0)))
    with contextlib.suppress(EOFError, ConnectionError):
        serve_jobs(pipe, job_runner)
    job_runner.close()


if __name__ == "__main__":
    main()
