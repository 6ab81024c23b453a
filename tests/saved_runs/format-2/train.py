import os
import signal
import time


def inject_fault(params):
    """Kill the runner or block, if `params` names this trial's directory and the marker file exists."""
    trial_directory = os.environ["HPO_TRIAL_DIR"]
    if trial_directory.endswith(params.get("kill_in", "?")) and os.path.exists(".kill"):
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pause()
    if trial_directory.endswith(tuple(params.get("block_in", ()))) and os.path.exists(".block"):
        time.sleep(600)


def objective(params):
    assert params["x"] < 0.8, "too large"
    for step in range(1, 5):
        yield {"loss": (params["x"] - 0.3) ** 2 + params.get("y", 0) + 1 / step, "other": float("nan")}
        inject_fault(params)


def evaluate_model(params):
    noise = int(os.environ["HPO_SEED"]) % 10 / 1000
    inject_fault(params)
    return {"loss": (params["x"] - 0.7) ** 2 + noise, "size": 1 + 9 * params["x"], "latency": 2 * params["x"]}


def require_data(params):
    assert not os.path.exists(".broken"), "no data"
    return params["x"]


def overwrite_file(params):
    with open("shared.txt", "w") as file:
        file.write(repr(params["x"]))
    time.sleep(0.3)
    with open("shared.txt") as file:
        return float(file.read())


class Trainer:
    def __init__(self, params):
        self.weight = 1.0

    def train(self, params, steps):
        inject_fault(params)
        self.weight *= (1 - params["lr"]) ** steps
        return self.weight

    def save(self, directory):
        (directory / "weight").write_text(repr(self.weight))

    def load(self, directory):
        self.weight = float((directory / "weight").read_text())

    def test(self):
        return {"held_out": self.weight}
