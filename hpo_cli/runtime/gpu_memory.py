"""Records that a trial's result may depend on the free memory of its GPU, which other trials reduce.

The record is a file in the trial's directory, so it reaches the backend from any process, even one that is killed.
"""

from __future__ import annotations

import os

from .import_hooks import call_after_import
from .observers import observe_calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

QUERY_MARKER_NAME = ".hpo-gpu-memory-query"
EXHAUSTION_MARKER_NAME = ".hpo-gpu-memory-exhaustion"

_QUERY_FUNCTIONS = {
    "torch.cuda.memory": "mem_get_info",
    "torch.accelerator.memory": "get_memory_info",
    "cupy.cuda.runtime": "memGetInfo",
    "pynvml": "nvmlDeviceGetMemoryInfo",
}
_EXHAUSTION_ERRORS = {
    "torch.cuda": "OutOfMemoryError",
    "tensorflow.python.framework.errors_impl": "ResourceExhaustedError",
}


def install_gpu_memory_patches() -> None:
    for module_name, function_name in _QUERY_FUNCTIONS.items():
        call_after_import(module_name, _build_query_patch(function_name))
    for module_name, class_name in _EXHAUSTION_ERRORS.items():
        call_after_import(module_name, _build_error_patch(class_name))
    call_after_import("subprocess", lambda module: observe_calls(module.Popen, "__init__", before=_record_command))


def _build_query_patch(function_name: str) -> Callable[[Any], None]:
    return lambda module: observe_calls(module, function_name, before=lambda *_, **__: _write_marker(QUERY_MARKER_NAME))


def _build_error_patch(class_name: str) -> Callable[[Any], None]:
    """An error is constructed before the script can catch it, even if native code raises it."""
    return lambda module: observe_calls(
        getattr(module, class_name), "__init__", before=lambda *_, **__: _write_marker(EXHAUSTION_MARKER_NAME)
    )


def _record_command(process: Any, args: Any, *other_args: Any, **kwargs: Any) -> None:
    """`args` has its name in `Popen`. A script that only prints the output of nvidia-smi cannot depend on it."""
    if "nvidia-smi" in str(args) and kwargs.get("stdout") is not None:
        _write_marker(QUERY_MARKER_NAME)


def _write_marker(name: str) -> None:
    """Reading the variable during an import makes each trial repeat that import, and so the query."""
    os.close(os.open(os.path.join(os.environ["HPO_TRIAL_DIR"], name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
