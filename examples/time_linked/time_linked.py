"""The TimeLinked problem of Chebykin et al. (2025).

A low `h` gives an immediate gain, but deviating from a slow linear decay adds to a penalty on all later training.
"""

import json

INTERVALS = 50


class TimeLinked:
    def __init__(self, params):
        self.state = {"t": 0.9, "penalty": 0.0, "interval": 0}

    def train(self, params, steps):
        state = self.state
        h = params["h"]
        state["penalty"] += 0.2 * abs(h - (1 - state["interval"] / INTERVALS))
        state["t"] *= (1 - 0.002 * max(2 - h - state["penalty"], 0)) ** steps
        state["interval"] += 1
        return {"fitness": 1.2 - state["t"] ** 2}

    def save(self, directory):
        (directory / "state.json").write_text(json.dumps(self.state))

    def load(self, directory):
        self.state = json.loads((directory / "state.json").read_text())
