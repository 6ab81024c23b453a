"""The copy of the metrics that a script logs to MLflow."""

from types import SimpleNamespace

from hpo_cli.runtime.mlflow_metrics import patch_tracking_client


def test_metric_that_is_logged_again_for_a_model_is_copied_once(tmp_path, monkeypatch):
    class Client:
        def log_metric(self, run_id, key, value):
            pass

        def log_batch(self, run_id, metrics):
            pass

    monkeypatch.setenv("HPO_TRIAL_DIR", str(tmp_path))
    patch_tracking_client(SimpleNamespace(TrackingServiceClient=Client))
    Client().log_metric("run", "loss", 0.9)
    for value, step, model_id in ((0.5, 1, None), (0.9, 0, "model")):
        Client().log_batch("run", [SimpleNamespace(key="loss", value=value, step=step, model_id=model_id)])
    assert (tmp_path / "mlflow-metrics.jsonl").read_text() == '{"loss": 0.9}\n{"loss": 0.5}\n'
