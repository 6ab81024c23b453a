"""The interface between the runner and an engine.

An engine depends only on the manifest and the history: it accesses no files, processes or clocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from hpo_cli.core.budget import StopReason
from hpo_cli.core.history import History
from hpo_cli.core.trial import Trial, TrialSuggestion
from hpo_cli.manifest.schema import Manifest


class Engine(ABC):
    """Drives one phase of a run.

    An engine may cache, but must make the same decisions when it is rebuilt from the journal.
    """

    suggests_eagerly = False
    """Whether the runner calls `suggest` as soon as a trial ends, even if no worker is free."""
    is_budgeted = True
    """Whether the run's time limit and target can end the phase early."""
    checks_target = False
    """Whether the engine checks the target itself, at points that do not depend on timing."""

    def __init__(self, manifest: Manifest, history: History) -> None:
        self._manifest = manifest
        self._history = history
        self._budget = manifest.budget

    @abstractmethod
    def suggest(self) -> Sequence[TrialSuggestion] | StopReason:
        """Return the next trials, an empty sequence to wait for a result, or why the phase is over.

        The runner adds the suggestions to the history before it calls this again.
        """

    @abstractmethod
    def get_required_checkpoint_ids(self) -> set[int]:
        """Return the ids of the trials whose checkpoints the engine or the result still needs."""

    def is_time_limited(self) -> bool:
        """Return whether the run's time limit can now end the phase, even though it is not budgeted."""
        return False

    def get_trials_to_resume(self) -> list[Trial]:
        """Return the trials that a previous runner left unfinished and that this phase must run."""
        return self._history.get_pending_trials()

    def order_queue(self, queued_trials: Sequence[Trial], new_trials: Sequence[Trial]) -> list[Trial]:
        """Return `queued_trials` and `new_trials` in the order in which they should start.

        Trials from `hpo add` come first among `new_trials`.
        """
        return [*queued_trials, *sorted(new_trials, key=lambda trial: trial.origin != "added")]

    def should_skip_repeats(self, trial: Trial, value: float) -> bool:
        """Return whether to skip the remaining repeats of `trial`, whose mean so far is `value`."""
        return False

    def get_warning(self, trial: Trial) -> str | None:
        """Return a warning for the user about `trial`, which has just ended, or None."""
        return None

    def get_rung_steps(self, trial: Trial) -> Sequence[int]:
        """Return the steps at which `trial` must wait for the result of `should_continue`."""
        return ()

    def should_continue(self, trial: Trial) -> bool:
        """Return False to prune `trial`, whose latest report has reached a rung."""
        return True
