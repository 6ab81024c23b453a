"""Resolves the engine that a manifest selects, and creates the engines of a run."""

from typing import Any

from hpo_cli.core.history import History
from hpo_cli.engines.base import Engine
from hpo_cli.engines.samplers import SAMPLER_DEFAULTS, choose_sampler, create_sampler
from hpo_cli.manifest.schema import Manifest
from hpo_cli.manifest.size_limits import MAX_WORKERS
from hpo_cli.worker.metrics.metric_files import is_per_trial

_MIN_SEQUENTIAL_BATCHES = 5


def resolve_engine_name(manifest: Manifest) -> str:
    """Return the name of the engine in `manifest`, with `auto` resolved."""
    return choose_sampler(manifest) if manifest.engine.name == "auto" else manifest.engine.name


def resolve_engine_options(name: str, manifest: Manifest) -> dict[str, Any]:
    """Return the options of the engine `name`, including defaults.

    The journal records them, so that a saved run does not depend on a later version's defaults.
    """
    return SAMPLER_DEFAULTS.get(name, {}) | manifest.engine.model_dump(exclude={"name"}, exclude_none=True)


def create_engines(manifest: Manifest, history: History) -> list[Engine]:
    """Create an engine for each phase of the run, in order.

    They are imported lazily: other commands need none of them, and a run needs only one kind.
    """
    from hpo_cli.engines.confirmation import ConfirmationPhase
    from hpo_cli.engines.reevaluation import ReevaluationPhase

    first_launch = history.launches[0]
    reevaluation = ReevaluationPhase(manifest, history)
    confirmation = ConfirmationPhase(manifest, history)
    if first_launch.engine == "pbt":
        from hpo_cli.engines.pbt.asynchronous import AsynchronousPbt
        from hpo_cli.engines.pbt.synchronous import SynchronousPbt

        pbt_class = AsynchronousPbt if manifest.selection_strategy.asynchronous else SynchronousPbt
        return [pbt_class(manifest, history), reevaluation, confirmation]

    from hpo_cli.engines.requests import EnqueuedTrialPhase
    from hpo_cli.engines.search import SearchEngine

    lag = first_launch.workers if manifest.reproducible else None
    search: Engine
    if manifest.objectives.fidelity:
        from hpo_cli.engines.multi_fidelity import MultiFidelityEngine

        search = MultiFidelityEngine(manifest, history, lag)
    else:
        sampler = create_sampler(first_launch.engine, manifest, first_launch.sampler_options)
        search = SearchEngine(manifest, history, sampler, lag=lag)
    return [reevaluation, search, EnqueuedTrialPhase(manifest, history), reevaluation, confirmation]


def create_search_engine(manifest: Manifest, history: History) -> Engine:
    """Create only the engine that spends the budget, for a caller that runs the trials itself."""
    return next(engine for engine in create_engines(manifest, history) if engine.is_budgeted)


def get_first_trial_steps(manifest: Manifest) -> int | None:
    """Return the `max_steps` of the first trial of `manifest`."""
    from hpo_cli.engines.pbt.intervals import get_first_interval_length

    return get_first_interval_length(manifest) if manifest.is_pbt else manifest.training.max_steps


def get_worker_limits(manifest: Manifest) -> tuple[int, int]:
    """Return the recommended and the absolute maximum number of concurrent trials for `manifest`.

    For an adaptive sampler, the first leaves `_MIN_SEQUENTIAL_BATCHES` batches to learn from.
    """
    if not is_per_trial(manifest.trial.metrics_from):
        return 1, 1  # Concurrent trials would read each other's metrics.
    max_workers = min(MAX_WORKERS, manifest.training.pop_size or manifest.training.max_trials or MAX_WORKERS)
    if manifest.engine.is_adaptive:
        return max(1, max_workers // _MIN_SEQUENTIAL_BATCHES), max_workers
    return max_workers, max_workers
