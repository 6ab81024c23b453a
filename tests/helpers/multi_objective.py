"""Manifests and a loss-latency trade-off for the tests of multiple objectives and outcome constraints."""

from helpers.project import SEARCH_MANIFEST, UNIT_RANGE

LOSS_OBJECTIVE = {"metric": "loss", "goal": "minimize"}
LATENCY_OBJECTIVE = {"metric": "ms", "goal": "minimize"}
XY_MANIFEST = SEARCH_MANIFEST | {
    "engine": "auto",
    "search_space": {"x": UNIT_RANGE, "y": UNIT_RANGE},
    "training": {"max_trials": 30},
}
LATENCY_CONSTRAINED_MANIFEST = XY_MANIFEST | {"constraints": ["ms <= 2"]}
TWO_OBJECTIVE_MANIFEST = XY_MANIFEST | {"objective": [LOSS_OBJECTIVE, LATENCY_OBJECTIVE]}
GRID_MANIFEST = SEARCH_MANIFEST | {"engine": "grid", "search_space": {"x": {"values": [1, 2, 3, 4]}}, "training": {}}


def compute_loss_and_latency(trial):
    """Trade loss against latency in x, with the optimal y at 0.3. The lowest loss within 2 ms is 0.85."""
    x = trial.params["x"]
    y = trial.params.get("y", 0.3)
    return {"loss": 1 - x + (y - 0.3) ** 2, "ms": 100**x}
