"""Converts SIGINT, SIGTERM and SIGHUP to a stop request that the runner checks between journal writes."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    """The state that the signal handler and the runner share."""

    signal_number: int | None = None
    """The first stop signal that was received."""
    in_user_code: bool = False
    """Set while user code runs in this process, where only an exception can stop it."""
    was_user_code_interrupted: bool = False
    """Set by `interrupt_user_code`. Whatever the interrupted code reported afterwards must be discarded."""

    def interrupt_user_code(self) -> None:
        """From another thread, raise KeyboardInterrupt in user code without stopping the run."""
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)


@contextmanager
def handle_stop_signals() -> Iterator[StopRequest]:
    """Install the signal handlers for the duration of the block. Outside the main thread, none is installed."""
    request = StopRequest()

    def handle_signal(signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGURG:
            request.was_user_code_interrupted |= request.in_user_code
        else:
            request.signal_number = request.signal_number or signal_number
        if request.in_user_code:
            request.in_user_code = False
            raise KeyboardInterrupt

    signal_numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGURG]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under `nohup`, it must stay ignored.
        signal_numbers.append(signal.SIGHUP)
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in signal_numbers:
            previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    try:
        yield request
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
