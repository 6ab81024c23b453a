"""Hyperparameter tuning from one manifest. `run` starts or continues a run, and `load` opens one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hpo_cli.core.errors import HpoError, UsageError

if TYPE_CHECKING:
    from hpo_cli.api.optuna_sampler import OptunaSampler as OptunaSampler
    from hpo_cli.api.runs import load, replay, run
    from hpo_cli.api.study import PendingTrial, Study
    from hpo_cli.report.result import Result
    from hpo_cli.running.replay_plan import Replay

# Without `OptunaSampler`, so that `import *` does not need Optuna.
__all__ = ["HpoError", "PendingTrial", "Replay", "Result", "Study", "UsageError", "load", "replay", "run"]

_MODULE_BY_NAME = {
    "OptunaSampler": "api.optuna_sampler",
    "PendingTrial": "api.study",
    "Replay": "running.replay_plan",
    "Result": "report.result",
    "Study": "api.study",
    "load": "api.runs",
    "replay": "api.runs",
    "run": "api.runs",
}


def __getattr__(name: str) -> Any:
    # The API is imported lazily, because every worker imports this package and must not load pydantic or numpy.
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
