"""Observes which model a training framework leaves the script with: its best, or its last.

After each training with early stopping or a best checkpoint, one trace record holds the evaluations and the index of
that model's. `worker/framework_evaluations.py` relates them to the trial's reports.
"""

from __future__ import annotations

import os
import sys

from .import_hooks import call_after_import
from .observers import observe_calls, wrap_function

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from typing import Any

EVALUATIONS_RECORD = "evaluations"
SANITY_CHECK_START = "[hpo] the sanity check starts"
SANITY_CHECK_END = "[hpo] the sanity check ends"
"""These lines are written to both output streams, so that the worker knows which output lies between them."""


def install_framework_patches(write_record: Callable[[str, str, str], None]) -> None:
    """Patch each framework once it is imported. `write_record` appends to the current trial's trace."""
    observer = _FrameworkObserver(write_record)
    call_after_import("lightgbm.callback", observer.patch_lightgbm)
    call_after_import("xgboost.callback", observer.patch_xgboost)
    call_after_import("catboost.core", observer.patch_catboost)
    call_after_import("transformers.trainer_callback", observer.patch_transformers)
    for package in ("keras", "tf_keras"):
        call_after_import(package, observer.patch_keras)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        call_after_import(package, observer.patch_lightning)


class _FrameworkObserver:
    """The patches. State is kept here and not on the frameworks' objects, which scripts pickle."""

    def __init__(self, write_record: Callable[[str, str, str], None]) -> None:
        self._write_record = write_record
        self._evaluations: dict[int, dict[Any, dict[str, float]]] = {}
        """The metrics of each running training, by the id of an object of it and then by epoch or step."""
        self._training_count = 0
        self._xgboost_training: tuple[int, str, list[dict[str, float]], int] | None = None
        """The id of the latest booster that `xgboost.train` returned with all its trees, and its record's fields."""
        self._has_xgboost_predicted = False

    def _add_evaluation(self, owner: object, position: Any, metrics: Mapping[str, Any]) -> None:
        self._evaluations.setdefault(id(owner), {})[position] = _extract_numbers(metrics)

    def _create_training_id(self) -> str:
        self._training_count += 1
        return f"{os.getpid()}-{self._training_count}"

    def _record_training(
        self, framework: str, evaluations: Sequence[Mapping[str, float]], best_index: int | None, training_id: str = ""
    ) -> None:
        """Record `evaluations`. The script is left with the model at `best_index`, or with the last if it is None."""
        import json

        final_index = len(evaluations) - 1 if best_index is None else best_index
        if not 0 <= final_index < len(evaluations):
            return
        names = evaluations[final_index]
        record = {
            "framework": framework,
            "curves": {name: [metrics.get(name, float("nan")) for metrics in evaluations] for name in names},
            "final_index": final_index,
            "keeps_best": best_index is not None,
        }
        self._write_record(EVALUATIONS_RECORD, training_id or self._create_training_id(), json.dumps(record))

    def patch_lightgbm(self, module: Any) -> None:
        """With early stopping, LightGBM predicts with and saves only the trees up to the best iteration."""

        def record_iteration(callback: Any, env: Any) -> None:
            if env.iteration == env.begin_iteration:
                self._evaluations.pop(id(callback), None)
            metrics = {f"{result[0]}'s {result[1]}": result[2] for result in env.evaluation_result_list}
            self._add_evaluation(callback, env.iteration, metrics)

        def record_stop(error: Exception, callback: Any, env: Any) -> None:
            if isinstance(error, module.EarlyStopException):
                evaluations = list(self._evaluations.pop(id(callback)).values())
                self._record_training("LightGBM", evaluations, error.best_iteration - env.begin_iteration)

        observe_calls(module._EarlyStoppingCallback, "__call__", before=record_iteration, on_error=record_stop)

    def patch_xgboost(self, module: Any) -> None:
        """`xgboost.train` returns all the trees, unless with `save_best`. The estimators and `cv` use the best."""

        def record_end(model: Any, container: Any, *args: Any, **kwargs: Any) -> None:
            stoppers = [callback for callback in container.callbacks if isinstance(callback, module.EarlyStopping)]
            if not stoppers:
                return
            booster = model.cvfolds[0].bst if container.is_cv else model
            best_index = int(booster.attr("best_iteration")) - stoppers[0].starting_round
            evaluations = _transpose_curves(container.history)
            if container.is_cv or stoppers[0].save_best or is_called_from("xgboost.sklearn"):
                self._record_training("XGBoost", evaluations, best_index)
            else:
                self._xgboost_training = id(model), self._create_training_id(), evaluations, best_index
                self._has_xgboost_predicted = False
                self._record_training("XGBoost", evaluations, None, self._xgboost_training[1])

        def record_use(booster: Any, uses_best: bool) -> None:
            if self._xgboost_training and self._xgboost_training[0] == id(booster):
                _, training_id, evaluations, best_index = self._xgboost_training
                self._record_training("XGBoost", evaluations, best_index if uses_best else None, training_id)

        def record_best_access(booster: Any) -> None:
            if not self._has_xgboost_predicted:
                record_use(booster, uses_best=True)

        def record_prediction(booster: Any, *args: Any, **kwargs: Any) -> None:
            self._has_xgboost_predicted = True
            record_use(booster, uses_best=kwargs.get("iteration_range", (0, 0))[1] > 0)

        booster_class = sys.modules["xgboost.core"].Booster
        observe_calls(module.CallbackContainer, "after_training", after=record_end)
        observe_calls(booster_class, "predict", before=record_prediction)
        observe_calls(booster_class, "__getitem__", before=lambda booster, _: record_use(booster, uses_best=True))
        for name in ("best_iteration", "best_score"):
            original = getattr(booster_class, name)
            setattr(booster_class, name, original.getter(wrap_function(original.fget, before=record_best_access)))

    def patch_catboost(self, module: Any) -> None:
        """With `use_best_model`, which is the default given an `eval_set`, CatBoost discards the later trees."""

        def record_end(_: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            evaluations = _transpose_curves(model.get_evals_result())
            best_index = model.get_best_iteration()
            if best_index is None or best_index >= len(evaluations):
                return
            if not model.get_all_params().get("use_best_model"):
                self._record_training("CatBoost", evaluations, None)
            elif model.tree_count_ == best_index + 1:
                best_scores = {score for scores in model.get_best_score().values() for score in scores.values()}
                if not best_scores.isdisjoint(evaluations[best_index].values()):  # `metric_period` skips iterations.
                    self._record_training("CatBoost", evaluations, best_index)

        observe_calls(module._CatBoostBase, "_train", after=record_end)

    def patch_transformers(self, module: Any) -> None:
        """With `load_best_model_at_end`, the `Trainer` reloads its best checkpoint before `on_train_end`."""

        def record_end(handler: Any, args: Any, state: Any, *other_args: Any, **kwargs: Any) -> None:
            evaluations: dict[int, dict[str, float]] = {}
            for entry in state.log_history:
                if any(name.startswith("eval_") for name in entry):
                    evaluations.setdefault(entry["step"], {}).update(_extract_numbers(entry))
            if args.load_best_model_at_end and state.best_model_checkpoint:
                best_step = int(state.best_model_checkpoint.rpartition("-")[2])
                self._record_training("Transformers", list(evaluations.values()), list(evaluations).index(best_step))
            elif any(isinstance(callback, module.EarlyStoppingCallback) for callback in handler.callbacks):
                self._record_training("Transformers", list(evaluations.values()), None)

        observe_calls(module.CallbackHandler, "on_train_end", before=record_end)

    def patch_keras(self, keras: Any) -> None:
        """Keras keeps the best model only with `restore_best_weights`, or a checkpoint with `save_best_only`."""
        callbacks = keras.callbacks

        def record_epoch(callback_list: Any, epoch: int, logs: Any = None) -> None:
            self._add_evaluation(callback_list, epoch, logs or {})

        def record_end(_: Any, callback_list: Any, *args: Any, **kwargs: Any) -> None:
            evaluations = self._evaluations.pop(id(callback_list), {})
            stoppers = [item for item in callback_list.callbacks if isinstance(item, callbacks.EarlyStopping)]
            best_index = None
            for item in callback_list.callbacks:
                if isinstance(item, callbacks.ModelCheckpoint) and item.save_best_only and item.best is not None:
                    best_index = _find_evaluation(evaluations.values(), item.monitor, float(item.best))
            for stopper in stoppers:
                # Keras 2 restores the weights only if it stopped the training.
                has_restored = stopper.stopped_epoch > 0 or not keras.__version__.startswith("2.")
                if stopper.restore_best_weights and stopper.best_weights is not None and has_restored:
                    best_index = list(evaluations).index(stopper.best_epoch)
            if stoppers or best_index is not None:
                self._record_training("Keras", list(evaluations.values()), best_index)

        observe_calls(callbacks.CallbackList, "on_epoch_end", before=record_epoch)
        observe_calls(callbacks.CallbackList, "on_train_end", after=record_end)

    def patch_lightning(self, lightning: Any) -> None:
        """Lightning never restores weights, but a `ModelCheckpoint` with a `monitor` saves the best ones."""
        callbacks = lightning.callbacks

        def record_validation(callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
            if trainer.state.fn == "fit" and not trainer.sanity_checking:
                self._add_evaluation(trainer, trainer.global_step, trainer.callback_metrics)

        def record_end(_: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
            evaluations = list(self._evaluations.pop(id(trainer), {}).values())
            if not trainer.is_global_zero:
                return
            for checkpoint in trainer.checkpoint_callbacks:
                if getattr(checkpoint, "best_model_score", None) is not None:
                    best_index = _find_evaluation(evaluations, checkpoint.monitor, float(checkpoint.best_model_score))
                    if best_index is not None:
                        self._record_training("Lightning", evaluations, best_index)
                        return
            if trainer.early_stopping_callbacks:
                self._record_training("Lightning", evaluations, None)

        def mark_start(trainer: Any) -> None:
            if trainer.enable_validation and trainer.num_sanity_val_steps:
                _write_marker(SANITY_CHECK_START)

        def mark_end(_: Any, trainer: Any) -> None:
            if trainer.enable_validation and trainer.num_sanity_val_steps:
                _write_marker(SANITY_CHECK_END)

        for callback_class in (callbacks.ModelCheckpoint, callbacks.EarlyStopping):
            observe_calls(callback_class, "on_validation_end", before=record_validation)
        observe_calls(lightning.Trainer, "_run_stage", after=record_end)
        observe_calls(
            lightning.Trainer,
            "_run_sanity_check",
            before=mark_start,
            after=mark_end,
            on_error=mark_end,
        )


def _write_marker(line: str) -> None:
    for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
        stream.flush()
        os.write(descriptor, f"\n{line}\n".encode())


def is_called_from(module_name: str) -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != module_name:
        frame = frame.f_back
    return frame is not None


def _extract_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    from .reports import to_scalar

    numbers = {str(name): to_scalar(value) for name, value in metrics.items()}
    return {name: number for name, number in numbers.items() if number is not None}


def _transpose_curves(curves_by_data_set: Mapping[str, Mapping[str, Sequence[Any]]]) -> list[dict[str, float]]:
    """Return the metrics of each iteration, named as in `valid-rmse`. Curves that skip iterations are left out."""
    curves = {
        f"{data_set}-{metric}": [value[0] if isinstance(value, tuple) else value for value in curve]  # (mean, std)
        for data_set, metrics in curves_by_data_set.items()
        for metric, curve in metrics.items()
    }
    length = max(map(len, curves.values()), default=0)
    complete_curves = {name: curve for name, curve in curves.items() if len(curve) == length}
    return [{name: float(curve[index]) for name, curve in complete_curves.items()} for index in range(length)]


def _find_evaluation(evaluations: Iterable[Mapping[str, float]], name: str, value: float) -> int | None:
    return next((index for index, metrics in enumerate(evaluations) if metrics.get(name) == value), None)
