"""Gives a script the trial's copy of `trial.config` when it opens that file by a path of its own."""

from __future__ import annotations

import builtins
import io
import os

from .import_hooks import peek_variable
from .patches import CONFIG_VARIABLE, write_record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _RedirectingOpener:
    """Replaces `open`. It is not a function, which a class that stores it would bind as a method."""

    def __init__(self) -> None:
        self.__wrapped__ = io.open
        self.__name__ = self.__qualname__ = "open"

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        original_path, _, copy_path = peek_variable(CONFIG_VARIABLE).partition("\n")
        if copy_path and set(mode) <= set("rbt") and _is_same_file(file, original_path):
            write_record("config", original_path)
            file = copy_path
        return self.__wrapped__(file, mode, *args, **kwargs)


def install_config_redirect() -> None:
    opener = _RedirectingOpener()
    vars(builtins)["open"] = vars(io)["open"] = opener


def _is_same_file(file: Any, path: str) -> bool:
    try:
        return not isinstance(file, int) and os.path.samefile(file, path)
    except (OSError, TypeError, ValueError):
        return False
