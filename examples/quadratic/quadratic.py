"""The toy problem of Jaderberg et al. (2017): training maximizes a surrogate of the true objective."""

import json

STEP_SIZE = 0.02


class Quadratic:
    def __init__(self, params):
        self.theta = [0.9, 0.9]

    def train(self, params, steps):
        for _ in range(steps):  # Gradient ascent on 1.2 - h0 * theta0^2 - h1 * theta1^2.
            self.theta = [t - STEP_SIZE * 2 * params[h] * t for t, h in zip(self.theta, ("h0", "h1"), strict=True)]
        return {"score": 1.2 - sum(t * t for t in self.theta)}

    def save(self, directory):
        (directory / "theta.json").write_text(json.dumps(self.theta))

    def load(self, directory):
        self.theta = json.loads((directory / "theta.json").read_text())
