"""`hpo_cli.OptunaSampler`: hpo's search as a sampler for an Optuna study."""

import operator
import secrets
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from hpo_cli.core.errors import UsageError
from hpo_cli.core.formatting import format_install_hint
from hpo_cli.core.seeds import SEED_LIMIT
from hpo_cli.manifest.size_limits import MAX_OBJECTIVES

try:
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler
    from optuna.study import Study
    from optuna.trial import FrozenTrial, TrialState
except ImportError as error:
    raise ImportError(f"hpo_cli.OptunaSampler needs Optuna; {format_install_hint('optuna')}") from error

from hpo_cli.api.optuna_mirror import StudyMirror

_ENGINE_NAMES = ("auto", "gp_bo", "tpe")


class OptunaSampler(BaseSampler):
    """Suggests all parameters of a trial jointly, with the engine of an hpo run.

    The search space and its conditions are inferred from the trials so far. All state is derived from the study's
    storage, so the sampler can join an existing study, and several processes can share one.

    Args:
        seed: Makes a sequential study reproducible. The default is a random one.
        engine: As in a manifest. `auto` is `gp_bo`, and `tpe` once the study has over 1,000 trials.
        constraints_func: As for Optuna's own samplers: a trial is feasible if none of the values is positive.
    """

    def __init__(
        self,
        seed: int | None = None,
        *,
        engine: Literal["auto", "gp_bo", "tpe"] = "auto",
        constraints_func: Callable[[FrozenTrial], Sequence[float]] | None = None,
    ) -> None:
        if engine not in _ENGINE_NAMES:
            raise UsageError(f"engine must be one of {', '.join(_ENGINE_NAMES)}, not {engine!r}")
        if seed is not None and not (hasattr(seed, "__index__") and seed >= 0):
            raise UsageError(f"seed must be an integer from 0, not {seed!r}")
        self._seed = secrets.randbelow(SEED_LIMIT) if seed is None else operator.index(seed)
        self._engine = engine
        self._constraints_func = constraints_func
        self._lock = threading.Lock()
        self._mirror: StudyMirror | None = None
        self._study_key: object = None

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        with self._lock:
            self._get_mirror(study).own_numbers.add(trial.number)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        """Return no distributions. `sample_independent` sees each range as it is declared, so it answers every call."""
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        with self._lock:
            try:
                return self._get_mirror(study).sample_value(trial.number, param_name, param_distribution)
            except BaseException:
                self._mirror = None  # An interrupt may have left it half updated.
                raise

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        if self._constraints_func:
            from optuna.samplers._base import _process_constraints_after_trial

            _process_constraints_after_trial(self._constraints_func, study, trial, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), engine=self._engine, constraints_func=self._constraints_func), (self._seed,)

    def _get_mirror(self, study: Study) -> StudyMirror:
        """Return the mirror of `study`. It reads the storage, since under Hyperband `study` shows only one bracket."""
        storage, study_id = study._storage, study._study_id
        study_key = (storage, study_id, study.study_name)
        if self._mirror is None or study_key != self._study_key:
            if len(study.directions) > MAX_OBJECTIVES:
                raise UsageError(f"OptunaSampler supports up to {MAX_OBJECTIVES} objectives; make some constraints")
            list_trials = partial(storage.get_all_trials, study_id, deepcopy=False)
            self._mirror = StudyMirror(study.directions, list_trials, self._engine, self._seed)
            self._study_key = study_key
        return self._mirror
