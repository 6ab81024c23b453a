"""Training scripts that more than one test module uses."""

# For scripts that work both as a function and as a command.
TRIAL_KINDS = [{"function": "train.py:objective"}, {"command": "python train.py {args}"}]

CURVE_SOURCE = """
def objective(params):
    for step in range(1, 28):
        yield {"loss": params["x"] + 1 / step, "tokens": 100 * step}
"""

# Trial 3 blocks until the file `gate` exists. Each call is logged to the file `calls`.
GATED_SOURCE = """
import os, time

def objective(params):
    with open("calls", "a") as file:
        print(params, file=file)
    while os.environ["HPO_TRIAL_DIR"].endswith("/3") and not os.path.exists("gate"):
        time.sleep(0.01)
    return params["x"]
"""

# Starts a child in a new session and an orphaned daemon, and writes all three process ids to the file `pids`.
SPAWNING_SOURCE = """
import os, subprocess, sys, time

def objective(params):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True, env={})
    daemon_pid = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True)
    with open("pids", "a") as file:
        file.write(f"{os.getpid()}\\n{child.pid}\\n{int(daemon_pid)}\\n")
    time.sleep(params.get("sleep_seconds", 600))
    return 1

if __name__ == "__main__":
    objective({})
"""

# A deterministic trainer: gradient descent with momentum on a quadratic.
MOMENTUM_SOURCE = """
import json

class Trainer:
    def __init__(self, params):
        self.state = {"w": 1.0, "v": 0.0, "lr": params["lr"]}
    def train(self, params, steps):
        state = self.state
        state["lr"] = params["lr"]
        for _ in range(steps):
            state["v"] = 0.9 * state["v"] + state["w"]
            state["w"] -= state["lr"] * state["v"]
        return state["w"] ** 2
    def save(self, directory):
        (directory / "state").write_text(json.dumps(self.state))
    def load(self, directory):
        self.state = json.loads((directory / "state").read_text())
"""
