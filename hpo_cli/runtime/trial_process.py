"""The life of a process that runs a trial: it waits for the worker's `start` message, runs, and exits.

The worker ends a function or trainer by closing the channel.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from .channel import Channel
from .failures import describe_exception
from .preloading import ImportRequest, apply_variables
from .process_state import pending_warnings
from .target_session import TargetSession

FUNCTION_THREAD_TIMEOUT_SECONDS = 1.0
"""A function's result is complete when it returns, so a thread that it left running is not waited for longer."""


def adopt_trial(channel: Channel, settings: dict[str, Any]) -> None:
    """Take on the `settings` of a `start` message, and the two output descriptors that came with it."""
    for output_descriptor in (1, 2):
        descriptor = channel.pop_descriptor()
        os.dup2(descriptor, output_descriptor)
        os.close(descriptor)
    apply_variables(settings["variables"])
    if "arguments" in settings:
        sys.argv[:] = settings["arguments"]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv = settings["command_line"]


def serve_calls(channel: Channel, session: TargetSession) -> None:
    """Answer the worker's calls of `session` until the channel closes, or SIGINT arrives between calls.

    A call is answered by a `report` for each item that it yields, and then by a `result` or an `error`.
    """
    pid = os.getpid()
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            method_name, *arguments = channel.receive()
            if method_name == "start":  # This process is being reused.
                adopt_trial(channel, *arguments)
                continue
            for message in _iter_answers(session, method_name, arguments):
                if os.getpid() != pid:  # The user's code forked, and both processes returned.
                    os._exit(0)
                channel.send(message)
    try:
        session.end_trial()
    except BaseException as error:
        print(describe_exception(error)[1], file=sys.stderr)


def abandon_trial(channel: Channel, pid: int, requests: list[ImportRequest] | None, reason: str) -> NoReturn:
    """Ask the worker to run the trial of process `pid` again, from a server that preloads less, and kill it.

    `requests` are the imports that can still be preloaded. None means that the target's module cannot be.
    """
    with contextlib.suppress(OSError):
        channel.send(("mismatch", None if requests is None else [tuple(request) for request in requests], reason))
    os.kill(pid, signal.SIGKILL)
    os._exit(1)


def _iter_answers(session: TargetSession, method_name: str, arguments: list[Any]) -> Iterator[tuple[Any, ...]]:
    try:
        result = getattr(session, method_name)(*arguments)
        if isinstance(result, Iterator):
            for report in result:
                yield "report", report
            result = None
    except GeneratorExit:
        raise
    except BaseException as error:
        answer = ("error", *describe_exception(error))
    else:
        answer = ("result", result)  # type: ignore[assignment]
    while pending_warnings:
        yield "warning", pending_warnings.pop()
    yield answer
