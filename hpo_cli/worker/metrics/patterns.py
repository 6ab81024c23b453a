"""Compiles and runs the regular expressions in `trial.patterns`, with the `regex` library for its timeout."""

import math
import re
from typing import TYPE_CHECKING

from hpo_cli.core.diagnostic_log import log_diagnostic
from hpo_cli.worker.errors import ManifestMismatchError

if TYPE_CHECKING:
    import regex

_TIMEOUT_SECONDS = 2.0
# The timeout is wall-clock time, so one attempt may expire only because the process was suspended.
_MAX_ATTEMPTS = 2
_MAX_UNROLLED_REPEATS = 100_000


def compile_pattern(text: str) -> regex.Pattern[str]:
    """Compile `text`, or raise ValueError if it is not a regular expression."""
    import regex  # Imported lazily, because most manifests have no patterns.

    # `regex` unrolls counted repeats, so nested ones could exhaust the memory.
    group_repeats = math.prod(map(int, re.findall(r"\)\{([1-9]\d*)", text)))
    max_atom_repeats = max(map(int, re.findall(r"(?<!\))\{([1-9]\d*)", text)), default=1)
    if group_repeats * max_atom_repeats > _MAX_UNROLLED_REPEATS:
        raise ValueError(f"its repeat counts multiply to over {_MAX_UNROLLED_REPEATS:,}; use + or * instead")
    try:
        return regex.compile(text)
    except (regex.error, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None


def search_with_timeout(name: str, pattern: regex.Pattern[str], line: str) -> regex.Match[str] | None:
    """Search `line` for `pattern`, which is `trial.patterns[name]`. Raise ManifestMismatchError on a timeout."""
    for _ in range(_MAX_ATTEMPTS):
        try:
            return pattern.search(line, timeout=_TIMEOUT_SECONDS)
        except TimeoutError:
            log_diagnostic(f"trial.patterns.{name} timed out")
    raise ManifestMismatchError(
        f"trial.patterns.{name} took over {_TIMEOUT_SECONDS:g} s on one line of {len(line):,} characters, "
        r"as a pattern does when it backtracks; remove nested or leading repeats such as (\w+\s*)+ and .*.*, "
        f"and continue the run with --set trial.patterns.{name}=..."
    )
