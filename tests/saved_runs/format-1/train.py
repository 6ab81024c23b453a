def objective(params):
    assert params["x"] < 0.8, "too large"
    for step in range(1, 5):
        yield {"loss": (params["x"] - 0.3) ** 2 + params.get("y", 0) + 1 / step, "other": float("nan")}


class Trainer:
    def __init__(self, params):
        self.weight = 1.0

    def train(self, params, steps):
        self.weight *= (1 - params["lr"]) ** steps
        return self.weight

    def save(self, directory):
        (directory / "weight").write_text(repr(self.weight))

    def load(self, directory):
        self.weight = float((directory / "weight").read_text())

    def test(self):
        return {"held_out": self.weight}
