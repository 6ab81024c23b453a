"""Decides whether a child of this process would work, and undoes what children would otherwise share."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import time
import warnings
from collections.abc import Collection

from .import_inputs import list_native_libraries

_FORK_SAFE_THREAD_NAMES = ("jemalloc_bg_thd",)
"""jemalloc, which pyarrow bundles, handles the loss of its background thread in a child."""
_GPU_DEVICE_PREFIXES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg")
"""These are opened when a compute runtime is initialized, but not by a management library such as NVML."""
_OMP_PAUSE_SOFT = 1
_THREAD_EXIT_SECONDS = 0.1
"""The kernel lists a thread for a moment after it has been joined."""


def fork_process() -> int:
    """Call `os.fork` without its warning about threads, which `find_fork_hazard` has already examined."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def list_descriptors() -> dict[int, str]:
    """Return the path, or the kernel's description, of each open file descriptor."""
    targets = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            targets[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return targets


def find_fork_hazard(own_descriptors: Collection[int]) -> str | None:
    """Return what this process has done that a child could not inherit, if anything.

    `own_descriptors` are the runtime's, and those that were open before any import.
    """
    for descriptor, target in list_descriptors().items():
        if target.startswith(_GPU_DEVICE_PREFIXES):
            return "initializes the GPU"
        if descriptor not in own_descriptors and target.startswith(("socket:", "pipe:", "anon_inode:[eventpoll]")):
            return "opens a socket or a pipe"
    if _has_shared_memory():
        return "maps writable shared memory"
    if _has_other_threads():
        _release_thread_pools()
        if _has_other_threads():
            time.sleep(_THREAD_EXIT_SECONDS)
        if _has_other_threads():
            return "starts a thread"
    return None


def read_file_offsets() -> dict[int, int]:
    """Return the offset of each regular file that is open for reading. A child shares it with its parent."""
    offsets = {}
    for descriptor in list_descriptors():
        access_mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        if access_mode != os.O_WRONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
            offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


def _has_shared_memory() -> bool:
    """Return whether there is a shared mapping without a file, through which one trial could affect the next."""
    with open("/proc/self/maps", errors="surrogateescape") as file:
        # A semaphore is only a lock, and joblib and tqdm create one on import.
        return any(" rw-s " in line and line.endswith("(deleted)\n") and "/sem." not in line for line in file)


def _has_other_threads() -> bool:
    for thread_id in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread_id}/comm") as file:
            if int(thread_id) != os.getpid() and file.read().strip() not in _FORK_SAFE_THREAD_NAMES:
                return True
    return False


def _release_thread_pools() -> None:
    """End the idle threads of OpenMP and OpenBLAS. Both start a new pool of the same size when it is next needed."""
    for path in list_native_libraries():
        if os.path.basename(path).startswith("libgomp"):
            import ctypes

            with contextlib.suppress(OSError, AttributeError):  # GCC has had this function since version 9.
                ctypes.CDLL(path).omp_pause_resource_all(_OMP_PAUSE_SOFT)
    pid = fork_process()  # OpenBLAS ends its threads in a fork handler.
    if pid == 0:
        os._exit(0)
    os.waitpid(pid, 0)
