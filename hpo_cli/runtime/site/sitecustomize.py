"""Installs the runtime's patches in each Python process of a trial. This directory is put on its PYTHONPATH."""

import os
import sys

if __name__ == "sitecustomize":
    directory = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != directory]
    if sys.version_info >= (3, 8):  # noqa: UP036
        sys.modules.setdefault("_hpo_runtime", type(sys)("_hpo_runtime")).__path__ = [os.path.dirname(directory)]
        __import__("_hpo_runtime.patches").patches.install_patches()
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # The user's own, which this one shadows.
    except ImportError:
        sys.modules[__name__] = this_module
