"""The message with which a worker configures a fork server."""

from __future__ import annotations

from typing import Any, NamedTuple


class ServerConfig(NamedTuple):
    """What to run. Exactly one of the first three fields is set. It is sent as a plain tuple."""

    script_path: str | None = None
    module_name: str | None = None
    target: tuple[str, str, int, str | None] | None = None
    """The arguments of `TargetSession`."""
    pid: int | None = None
    """The pid that the worker started. The server forks only if that is its own, and not a wrapper's or None."""
    requests: list[tuple[Any, ...]] | None = None
    """The only imports to preload. If None, the server learns them from the source and from its children."""
    shares_target: bool = True
    """Whether the server imports the target's module, rather than each child."""
