"""The program that starts the runtime in the user's interpreter: `python bootstrap.py FD`."""

import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("hpo needs Python 3.8 or later to run a trial, but this is " + sys.version.split()[0])
    directory = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != directory]
    startup_modules = set(sys.modules)
    sys.modules.setdefault("_hpo_runtime", type(sys)("_hpo_runtime")).__path__ = [directory]
    __import__("_hpo_runtime.server").server.main(int(sys.argv[1]), startup_modules)
