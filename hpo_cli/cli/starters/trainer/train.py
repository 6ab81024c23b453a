"""Replace this example, noisy gradient descent, with your own training. hpo seeds `random`, numpy and torch."""

import json
import random


class Trainer:
    def __init__(self, params):
        self.weights = [1.0] * 50

    def train(self, params, steps):
        # Read the parameters here, not only in __init__: they change between calls.
        for _ in range(steps):
            self.weights = [w - params["lr"] * (w + random.gauss(0, 1)) for w in self.weights]
        return {"val_loss": sum(w * w for w in self.weights) / len(self.weights)}

    def save(self, directory):
        (directory / "weights.json").write_text(json.dumps(self.weights))

    def load(self, directory):
        self.weights = json.loads((directory / "weights.json").read_text())
