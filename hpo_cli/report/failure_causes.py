"""Group failed trials by their normalized error message."""

import re
from collections import defaultdict
from dataclasses import dataclass

from hpo_cli.core.history import History
from hpo_cli.core.trial import Trial, TrialState

_NUMBER_PATTERN = re.compile(
    r"(?P<code>\b(?:code|errno|error|status|signal|exit|returncode|exitcode)\b[ :=(]{1,3}-?\d+\b(?!\.\d))"
    r"|0x[0-9a-f]+|-?\d[\d.]*(?:e[-+]?\d+)?",
    re.IGNORECASE,
)
_EXCEPTION_PATTERN = re.compile(r"^(?:\[\w+\]: )?([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)


@dataclass(frozen=True)
class FailureCause:
    """Failed trials whose error messages differ only in their numbers."""

    trials: list[Trial]
    error: str
    """The one-line error of the first trial."""


def group_failures(history: History) -> list[FailureCause]:
    """Partition the failed trials in `history`, auxiliary ones included, by cause, with the most frequent first."""
    trials_by_error: defaultdict[str, list[Trial]] = defaultdict(list)
    for trial in (*history.trials, *history.auxiliary_trials.values()):
        if trial.state is TrialState.FAILED:
            trials_by_error[_normalize_error(_summarize_error(trial))].append(trial)
    groups = sorted(trials_by_error.values(), key=len, reverse=True)
    return [FailureCause(trials, _summarize_error(trials[0])) for trials in groups]


def _normalize_error(error: str) -> str:
    """Replace sizes, losses and addresses in `error`, which vary between trials, with "#". Keep error codes."""
    return _NUMBER_PATTERN.sub(lambda match: match["code"] or "#", error)


def _summarize_error(trial: Trial) -> str:
    """Return the first line of the error of `trial`, with the last exception in a failed command's output.

    The exception is added because a command's last line may be only its launcher's exit message.
    """
    error = (trial.error or "").strip().split("\n")[0]
    if not error.startswith("exited with code"):
        return error
    exceptions = _EXCEPTION_PATTERN.findall(trial.detail or "")
    if not exceptions:
        return error
    last_exception = exceptions[-1].strip()
    return error if last_exception in error else f"{error} (after {last_exception})"
