import signal

import pytest


@pytest.fixture(autouse=True)
def default_sigint_disposition():
    """Let child processes receive SIGINT, even if the tests run in a background shell that ignores it.

    `exec` preserves an ignored signal, but resets one that has a handler to its default disposition.
    """
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)
