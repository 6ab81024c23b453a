"""Copies a command's stdout and stderr to its log, and splits them into lines."""

import os
import re
import selectors
from collections.abc import Callable, Iterator
from typing import Protocol

from hpo_cli.runtime.frameworks import SANITY_CHECK_END, SANITY_CHECK_START
from hpo_cli.worker.errors import ANSI_ESCAPE_PATTERN

MAX_LINE_BYTES = 1 << 20

_READ_BYTES = 1 << 20
_POLL_TIMEOUT_SECONDS = 0.1
_EXIT_POLL_TIMEOUT_SECONDS = 0.005
_RETAINED_LINES = 50
_RETAINED_BYTES = 1 << 13
_CLASSIFIED_CHARS = 1000
_WARNING_PATTERN = re.compile(r":\d+: \w*Warning\b")
_STACK_FRAME_PATTERN = re.compile(r'[\s|]*+File "[^"]*+", line \d')
_SOURCE_LISTING_PATTERN = re.compile(r"[│|]?\s*+(?:❱|-*>)?\s*+\d++ (?:│|\s{3})|>\s{3}|E\s{3}")
"""A line of source code in a traceback from rich, IPython or pytest."""
_EXCEPTION_LINE_PATTERN = re.compile(r"[\w.]+(Error|Exception)")


class LineSplitter:
    """Splits one stream into lines in bounded memory. Warnings, tracebacks and the code that they quote are dropped,
    as is the output of a sanity check that the runtime has marked.

    Of a chunk that contains none of `prefilter_substrings`, only the last lines are kept, since they may give
    context to a later report. The caller may append to that list at any time.
    """

    def __init__(self, prefilter_substrings: list[bytes]) -> None:
        self._prefilter_substrings = prefilter_substrings
        self._partial_line = b""
        self._expects_source_line = False
        self._is_in_traceback = False
        self._is_in_sanity_check = False

    def has_unterminated_text(self, text: str) -> bool:
        return text.encode() in self._partial_line

    def split_chunk(self, chunk: bytes) -> Iterator[str]:
        """Yield the lines that `chunk` completes. An empty chunk marks the end of the stream."""
        data, _, partial_line = (self._partial_line + (chunk or b"\n")).rpartition(b"\n")
        self._partial_line = partial_line[-MAX_LINE_BYTES:]
        # An ANSI escape inside a metric's name would hide it from the prefilter.
        if not (b"\x1b" in data or any(substring in data for substring in self._prefilter_substrings)):
            segments = data[-_RETAINED_BYTES:].rsplit(b"\n", _RETAINED_LINES)
            if len(data) > _RETAINED_BYTES:
                del segments[0]  # It may start in the middle of a line.
            data = b"\n".join(segments)
        if data:
            yield from filter(self._accept_line, data.decode(errors="replace").split("\n"))

    def _accept_line(self, line: str) -> bool:
        """Update the parser's state with `line`, and return whether it is outside any warning or traceback."""
        if self._is_in_sanity_check or line == SANITY_CHECK_START:
            self._is_in_sanity_check = line != SANITY_CHECK_END
            return False
        text = line[:_CLASSIFIED_CHARS]
        if "\x1b" in text:
            text = ANSI_ESCAPE_PATTERN.sub("", text)
        has_warning = "Warning" in text
        if "Traceback" in text or _STACK_FRAME_PATTERN.match(text) or (has_warning and _WARNING_PATTERN.search(text)):
            self._expects_source_line = True
            self._is_in_traceback = not has_warning
            return False
        if not self._expects_source_line:
            return True
        # A warning quotes one line. A traceback continues until its exception, which is not a report either.
        if text.startswith(("  ", "│", "╰")) or _SOURCE_LISTING_PATTERN.match(text):
            self._expects_source_line = self._is_in_traceback
            return False
        self._expects_source_line = False
        return not (self._is_in_traceback and _EXCEPTION_LINE_PATTERN.match(text))


class Process(Protocol):
    """A `Popen`, or a process from a fork server."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...


class OutputStreams:
    """Separate pipes for stdout and stderr, since on one pipe a progress bar would merge with the other's lines.

    The pipes are registered before the command starts, because epoll then lists them in the order of their writes.
    """

    def __init__(self, log_path: str, prefilter_substrings: list[bytes]) -> None:
        self._log_file = open(log_path, "ab", buffering=0)  # noqa: SIM115
        self._selector = selectors.DefaultSelector()
        self._splitters: dict[int, LineSplitter] = {}
        """The splitter for each pipe, by the descriptor of its read end."""
        self.write_descriptors: list[int] = []
        for read_descriptor, write_descriptor in (os.pipe(), os.pipe()):
            self._splitters[read_descriptor] = LineSplitter(prefilter_substrings)
            self.write_descriptors.append(write_descriptor)
            self._selector.register(read_descriptor, selectors.EVENT_READ)

    def wake_on(self, descriptor: int) -> None:
        """Make `iter_lines` yield its heartbeat without delay while `descriptor` is readable."""
        self._selector.register(descriptor, selectors.EVENT_READ)

    def close_write_ends(self) -> None:
        """Close this process's copies of `write_descriptors`, once the command has its own."""
        while self.write_descriptors:
            os.close(self.write_descriptors.pop())

    def iter_lines(self, process: Process, get_report_count: Callable[[], int]) -> Iterator[str]:
        """Yield the lines of `process` until it exits, with an empty line after each poll as a heartbeat.

        An unterminated last line, such as a progress bar, is yielded unless `get_report_count` shows that the other
        stream has reported since.
        """
        report_counts: dict[int, int] = {}  # After each pipe's last read, in the order of those reads.
        is_last_poll = False
        while not is_last_poll:
            # A child that outlives the command may hold the pipes open, so do not wait for the end of file.
            is_last_poll = not self._selector.get_map() or process.poll() is not None
            has_open_pipe = any(descriptor in self._selector.get_map() for descriptor in self._splitters)
            timeout = _POLL_TIMEOUT_SECONDS if has_open_pipe else _EXIT_POLL_TIMEOUT_SECONDS
            for key in self._select_pipes(0 if is_last_poll else timeout):
                if chunk := os.read(key.fd, _READ_BYTES):
                    self._log_file.write(chunk)
                    yield from self._splitters[key.fd].split_chunk(chunk)
                    report_counts.pop(key.fd, None)
                    report_counts[key.fd] = get_report_count()
                else:
                    self._selector.unregister(key.fd)
            yield ""
        final_count = get_report_count()
        for descriptor, report_count in report_counts.items():
            if report_count == final_count:
                yield from self._splitters[descriptor].split_chunk(b"")
        process.wait()

    def has_unterminated_text(self, text: str) -> bool:
        """Return whether `text` is on a line that has not ended, such as that of a progress bar."""
        return any(splitter.has_unterminated_text(text) for splitter in self._splitters.values())

    def copy_to_log(self) -> None:
        """Log the output that has arrived, without parsing it. A process that is exiting would block on a full pipe."""
        for key in self._select_pipes(0):
            self._log_file.write(os.read(key.fd, _READ_BYTES))

    def _select_pipes(self, timeout: float) -> list[selectors.SelectorKey]:
        return [key for key, _ in self._selector.select(timeout) if key.fd in self._splitters]

    def log_message(self, message: str) -> None:
        self._log_file.write(f"\n[hpo] {message}\n".encode())

    def close(self) -> None:
        for descriptor in (*self._splitters, *self.write_descriptors):
            os.close(descriptor)
        self._selector.close()
        self._log_file.close()
