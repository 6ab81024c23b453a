"""Copies the metrics that a script logs to MLflow into its trial's directory, for `trial.metrics_from`."""

from __future__ import annotations

import json
import os

from .observers import observe_calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_FILE_NAME = "mlflow-metrics.jsonl"


def patch_tracking_client(client_module: Any) -> None:
    """Observe the client in `client_module`, through which `mlflow.log_metric`, loggers and autologging all log."""
    logged_values: set[tuple[str, str, float]] = set()

    def observe_metric(result: Any, client: Any, run_id: str, key: str, value: Any, *args: Any, **kwargs: Any) -> None:
        logged_values.add((run_id, key, float(value)))
        _append_records([{key: float(value)}])

    def observe_batch(result: Any, client: Any, run_id: str, metrics: Any = (), *args: Any, **kwargs: Any) -> None:
        record_by_step: dict[int, dict[str, float]] = {}
        for metric in metrics:
            # `log_model` logs an earlier step's metrics again, to link them to the model.
            if getattr(metric, "model_id", None) and (run_id, metric.key, metric.value) in logged_values:
                continue
            logged_values.add((run_id, metric.key, float(metric.value)))
            record_by_step.setdefault(metric.step, {})[metric.key] = float(metric.value)
        _append_records(record_by_step.values())

    observe_calls(client_module.TrackingServiceClient, "log_metric", observe_metric)
    observe_calls(client_module.TrackingServiceClient, "log_batch", observe_batch)


def _append_records(records: Iterable[dict[str, float]]) -> None:
    text = "".join(f"{json.dumps(record)}\n" for record in records)
    if text and "HPO_TRIAL_DIR" in os.environ:
        with open(os.path.join(os.environ["HPO_TRIAL_DIR"], _FILE_NAME), "a", encoding="utf-8") as file:
            file.write(text)
