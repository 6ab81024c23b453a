"""Applies the isolation rules to `trial.outputs`: paths that untracked processes write, as the user has declared."""

import glob
import os
import re
import time
from collections.abc import Iterator, Sequence

from hpo_cli.tracking.attempt import TrackedAttempt
from hpo_cli.tracking.operations import Action
from hpo_cli.tracking.records import Claim, ClaimKind, Scope
from hpo_cli.tracking.writes import WriteGuard


def translate_pattern(pattern: str) -> str:
    """Return a regular expression for the paths that the glob `pattern` matches, and for those under them."""
    return re.sub(r"\\[zZ]\Z", "", glob.translate(pattern, recursive=True, include_hidden=True)) + r"(?:/|\Z)"


class DeclaredOutputs:
    """`patterns` are globs, relative to the real directory `cwd`. One that matches a directory covers its files."""

    def __init__(self, patterns: Sequence[str], cwd: str, run_directory: str) -> None:
        self._patterns = [os.path.realpath(os.path.join(glob.escape(cwd), pattern)) for pattern in patterns]
        self._run_prefix = os.path.join(os.path.realpath(run_directory), "")

    def create_scopes(self, attempt: TrackedAttempt) -> None:
        """Make trials take turns, and evict what each leaves at these paths."""
        workspace = attempt.registry.own
        for pattern in self._patterns:
            expression = translate_pattern(pattern)
            if expression not in workspace.scopes:
                with attempt.registry.lock():
                    scope = Scope(trigger=pattern, requester_params={}, is_permanent=True)
                    workspace.store.set_value("scopes", expression, scope)

    def remove_existing_files(self, writes: WriteGuard) -> None:
        """Preserve and delete the files that exist, since a script may resume from them. They return afterwards."""
        for path in list(self._iter_files()):
            writes.claim_file(path, Action.DELETE)
            writes.detector.unwatch_file(path)  # The trial does not announce its writes.
            os.unlink(path)

    def claim_new_files(self, attempt: TrackedAttempt, writes: WriteGuard) -> None:
        """Record the files that have appeared as the work of `attempt`. It needs the registry's lock."""
        workspace = attempt.registry.own
        for path in self._iter_files():
            if path not in workspace.claims:
                attempt.update_record()
                writes.claimed_paths.add(path)
                workspace.set_claim(path, Claim(kind=ClaimKind.FILE, writers=[attempt.id], time=time.time()))

    def _iter_files(self) -> Iterator[str]:
        for pattern in self._patterns:
            for match in map(os.path.realpath, glob.glob(pattern, recursive=True, include_hidden=True)):
                paths = [f"{directory}/{name}" for directory, _, names in os.walk(match) for name in names]
                if os.path.isfile(match):
                    paths.append(match)
                yield from (path for path in paths if not path.startswith(self._run_prefix))
