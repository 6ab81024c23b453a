import os
import time


def block_if_requested(params):
    """Block if `params` names this trial's directory and the variable BLOCK is set, so that the run can be killed."""
    if os.environ["HPO_TRIAL_DIR"].endswith(params.get("block_in", "?")) and os.environ.get("BLOCK"):
        time.sleep(600)


def objective(params):
    assert params["x"] < 0.8, "too large"
    for step in range(1, params.get("epochs", 4) + 1):
        yield {"loss": (params["x"] - 0.3) ** 2 + params.get("y", 0) + 1 / step, "other": float("nan")}
        block_if_requested(params)


class Trainer:
    def __init__(self, params):
        self.weight = 1.0

    def train(self, params, steps):
        block_if_requested(params)
        self.weight *= (1 - params["lr"]) ** steps
        return self.weight

    def save(self, directory):
        (directory / "weight").write_text(repr(self.weight))

    def load(self, directory):
        self.weight = float((directory / "weight").read_text())

    def test(self):
        return {"held_out": self.weight}
