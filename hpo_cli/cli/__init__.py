"""The entry point of the `hpo` command."""

import gc
import io
import os
import sys

from hpo_cli.core.diagnostic_log import log_diagnostic
from hpo_cli.core.errors import HpoError
from hpo_cli.core.secrets import find_manifest_secrets, register_secrets


def main() -> None:
    """Run the command line, and convert an HpoError or OSError to a message and an exit code."""
    # Imports and journals allocate long-lived objects, so collecting at the default threshold wastes time.
    gc.set_threshold(100_000)
    _configure_standard_streams()
    register_secrets(find_manifest_secrets(sys.argv[1:]))  # The command of `hpo init` may contain a credential.
    from hpo_cli.cli.app import app
    from hpo_cli.cli.terminal import print_error

    try:
        app(prog_name="hpo")
    except HpoError as error:
        log_diagnostic("the command failed", error)
        print_error(str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        log_diagnostic("the command failed", error)
        print_error(f"{error.filename or 'cannot continue'}: {error.strerror or error}")
        sys.exit(1)
    finally:
        gc.freeze()  # Excludes existing objects from the collection at interpreter shutdown.


def _configure_standard_streams() -> None:
    """Reopen closed standard streams on the null device, and escape output that cannot be encoded."""
    # A closed descriptor would be reused by the next file opened, and the journal would receive our output.
    for descriptor, (name, mode) in enumerate((("stdin", "r"), ("stdout", "w"), ("stderr", "w"))):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(descriptor, True)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
