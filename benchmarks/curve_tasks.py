"""Live tuning tasks with a learning curve or a fidelity parameter. Each trains in about 20 ms at full size.

A task maps `params` and a `seed` to its validation loss after each epoch. Its name determines its seeds, and is
its key in curve_scales.json, which `python benchmarks/curve_tasks.py` writes.
"""

import json
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from live_tasks import (
    compute_softmax,
    compute_validation_mse,
    declare_choice,
    declare_int,
    declare_linear,
    declare_log,
    load_character_dataset,
    load_dataset,
)
from quality_tasks import build_space

SCALES_PATH = Path(__file__).with_name("curve_scales.json")
MAX_REGRET = 3.0
_STEPS_PER_EPOCH = 8
_REFERENCE_TRIAL_COUNT = 300


@dataclass(frozen=True)
class CurveTask:
    """A training function, its search space, and the declaration of its fidelity parameter."""

    name: str
    train: Callable
    space: dict
    fidelity: dict
    """At most one entry of a `search_space`, which is not in `space`."""
    is_held_out: bool = False
    is_misleading: bool = False
    """Whether the task was designed so that the best configurations at low fidelity are poor at full size."""
    max_steps: int = 30
    """The number of reports at full size."""

    @property
    def budget(self):
        """The steps of twenty trainings."""
        return 20 * self.max_steps

    def curve(self, params, seed):
        """Return the validation losses of `params`, at full size by default. A diverged curve ends in NaN."""
        full_size = {name: declaration["max"] for name, declaration in self.fidelity.items()}
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            losses = []
            for loss in self.train(full_size | params, seed):
                if not math.isfinite(loss):
                    return [*losses, math.nan]
                losses.append(loss)
        return losses

    def evaluate_on_fresh_seeds(self, params):
        """Return the mean final loss of `params` on two seeds that no search uses."""
        return float(np.nan_to_num(np.mean([self.curve(params, seed)[-1] for seed in (1, 2)]), nan=math.inf))

    def regret(self, params):
        """Return 0 for the best of 300 random trials, and 1 for the median best of 20. `params` may be None."""
        scale = json.loads(SCALES_PATH.read_text())[self.name]
        loss = math.inf if params is None else self.evaluate_on_fresh_seeds(params)
        return min((loss - scale["best"]) / (scale["random"] - scale["best"]), MAX_REGRET)


def compute_lr_multiplier(schedule, progress):
    if schedule == "step":
        return 0.1 ** ((progress >= 0.5) + (progress >= 0.75))
    return (1 + math.cos(math.pi * progress)) / 2 if schedule == "cosine" else 1.0


@cache
def load_rows(dataset_name):
    """Return the training features and targets, and the validation features and targets."""
    rng = np.random.default_rng(0)
    if dataset_name == "characters":
        return load_character_dataset(2)
    if dataset_name == "noisy_digits":
        x, y, x_val, y_val = load_dataset("digits", 300)
        return x, np.where(rng.random(len(y)) < 0.3, rng.integers(10, size=len(y)), y), x_val, y_val
    if dataset_name == "spirals":
        labels = np.arange(1200) % 3
        radii = rng.random(1200)
        angles = 4 * radii + 2 * math.pi / 3 * labels + 0.3 * rng.standard_normal(1200)
        points = 2 * radii[:, None] * np.column_stack([np.sin(angles), np.cos(angles)])
        return points[:800], labels[:800], points[800:], labels[800:]
    return load_dataset(dataset_name, 500)


def train_network(dataset_name, schedule, params, seed):
    """Yield the validation loss after each epoch of SGD with momentum, on a network with one hidden layer."""
    x, y, x_val, y_val = load_rows(dataset_name)
    row_count = round(params.get("data_fraction", 1) * len(x))
    is_classifier = y.dtype.kind == "i"
    targets = np.eye(y.max() + 1)[y] if is_classifier else y[:, None]
    rng = np.random.default_rng(seed)
    width = params.get("width", 32)
    shapes = [(x.shape[1], width), (width, targets.shape[1])]
    weights = [rng.normal(0, params.get("init", 1) / math.sqrt(shape[0]), shape) for shape in shapes]
    weights += [np.zeros(shape[1]) for shape in shapes]
    velocities = [np.zeros_like(weight) for weight in weights]

    def forward(inputs):
        hidden = np.maximum(inputs @ weights[0] + weights[2], 0)
        output = hidden @ weights[1] + weights[3]
        return hidden, compute_softmax(output) if is_classifier else output

    epoch_count = params.get("epochs", 30)
    for epoch in range(epoch_count):
        learning_rate = params["lr"] * compute_lr_multiplier(schedule, epoch / epoch_count)
        for batch in rng.integers(row_count, size=(_STEPS_PER_EPOCH, params.get("batch", 32))):
            inputs = x[batch]
            hidden, output = forward(inputs)
            output_gradient = (output - targets[batch]) / len(batch)
            hidden_gradient = output_gradient @ weights[1].T * (hidden > 0)
            gradients = [inputs.T @ hidden_gradient, hidden.T @ output_gradient]
            gradients += [hidden_gradient.sum(axis=0), output_gradient.sum(axis=0)]
            for weight, velocity, gradient in zip(weights, velocities, gradients, strict=True):
                velocity[:] = params["momentum"] * velocity + gradient + params["decay"] * weight
                weight -= learning_rate * velocity
        _, output = forward(x_val)
        errors = -np.log(output[np.arange(len(y_val)), y_val]) if is_classifier else (output[:, 0] - y_val) ** 2
        yield float(errors.mean())


@cache
def build_decision_rules(depth):
    """Return the training and validation rows' membership in 400 random conjunctions of `depth` thresholds."""
    x, _, x_val, _ = load_rows("friedman")
    rng = np.random.default_rng(depth)
    columns = rng.integers(x.shape[1], size=(400, depth))
    thresholds = rng.uniform(-1.2, 1.2, (400, depth))
    signs = rng.choice([-1, 1], (400, depth))
    rules = [(signs * (rows[:, columns] - thresholds) > 0).all(axis=2).T.astype(float) for rows in (x, x_val)]
    means = rules[0].mean(axis=1, keepdims=True)
    return rules[0] - means, rules[1] - means


def train_boosted_rules(params, seed):
    """Yield the validation error after every ten rounds of gradient boosting. Low learning rates start slowly."""
    _, residuals, _, val_residuals = load_rows("friedman")
    rules, val_rules = build_decision_rules(params["depth"])
    curvatures = (rules**2).sum(axis=1) + params["l2"]
    rng = np.random.default_rng(seed)
    for round_number in range(1, params["rounds"] + 1):
        first_rule = rng.integers(len(rules) - params["candidates"])
        candidates = slice(first_rule, first_rule + params["candidates"])
        gradients = rules[candidates] @ residuals
        index = (gradients**2 / curvatures[candidates]).argmax()
        step = params["lr"] * gradients[index] / curvatures[first_rule + index]
        residuals = residuals - step * rules[first_rule + index]
        val_residuals = val_residuals - step * val_rules[first_rule + index]
        if round_number % 10 == 0:
            yield float(np.mean(val_residuals**2))


def train_support_vectors(params, seed):
    """Yield the validation error of support vector regression, once."""
    from sklearn.svm import SVR

    model = SVR(C=params["C"], gamma=params["gamma"], epsilon=params["epsilon"], max_iter=3000)
    yield compute_validation_mse(model, "friedman", params["rows"])


def simulate_slow_start(params, seed):
    """Yield a curve that converges more slowly and to a lower loss for a low `x`, like a learning rate in boosting."""
    for step in range(1, 31):
        yield 0.1 * params["x"] + 0.1 * (params["y"] - 0.3) ** 2 + 0.4 * math.exp(-(60 ** params["x"]) * step / 30)


def simulate_warm_up(params, seed):
    """Yield a curve with a warm-up of up to 40% of its length, which `x` lengthens. A long one ends lower."""
    progress = np.cumsum(np.minimum(np.arange(1, 31) / (1 + 12 * params["x"]), 1) ** 2)
    yield from (0.3 * (params["y"] - 0.3) ** 2 - (0.5 + 0.4 * params["x"]) * (1 - np.exp(-progress / 1.5))).tolist()


def _declare_unit_square(default_x):
    """Declare `x` and `y`. The defaults start fast, so that the first incumbent is the one that misleads."""
    return {"x": declare_linear(0.0, 1.0) | {"default": default_x}, "y": declare_linear(0.0, 1.0) | {"default": 0.3}}


_SGD = {"lr": declare_log(1e-3, 3.0), "momentum": declare_linear(0.0, 0.98), "decay": declare_log(1e-6, 0.3)}
_SGD_INIT = _SGD | {"init": declare_log(0.03, 10.0), "batch": declare_choice(8, 16, 32, 64)}
_SGD_WIDTH = _SGD | {"width": declare_int(8, 64, log=True)}
_BOOSTING = {
    "lr": declare_log(0.01, 1.5),
    "depth": declare_int(1, 4),
    "candidates": declare_int(2, 128, log=True),
    "l2": declare_log(0.01, 1000.0),
}
_SVR = {"C": declare_log(1e-2, 1e3), "gamma": declare_log(1e-4, 10.0), "epsilon": declare_log(1e-3, 1.0)}
_EPOCHS = {"epochs": declare_int(3, 30)}
_ROWS = {"data_fraction": declare_linear(0.1, 1.0)}
_WIDTH = {"width": declare_int(6, 60)}
_ROUNDS = {"rounds": declare_int(30, 300) | {"step": 10}}


def _define_network_task(dataset_name, schedule, space, fidelity, **flags):
    name = "-".join([dataset_name, schedule, *fidelity])
    return CurveTask(name, partial(train_network, dataset_name, schedule), space, fidelity, **flags)


TASKS = {
    task.name: task
    for task in [
        _define_network_task("spirals", "constant", _SGD_WIDTH, _EPOCHS),
        _define_network_task("digits", "step", _SGD_INIT, _EPOCHS),
        _define_network_task("friedman", "cosine", _SGD_INIT, _EPOCHS),
        _define_network_task("friedman", "step", _SGD_INIT, _WIDTH),
        _define_network_task("digits", "cosine", _SGD_WIDTH, _ROWS),
        _define_network_task("noisy_digits", "constant", _SGD_WIDTH, _EPOCHS, is_misleading=True),
        CurveTask("boosting-rounds", train_boosted_rules, _BOOSTING, _ROUNDS, is_misleading=True),
        CurveTask("svr-rows", train_support_vectors, _SVR, {"rows": declare_int(40, 400)}, max_steps=1),
        CurveTask("slow-start", simulate_slow_start, _declare_unit_square(0.9), {}),
        CurveTask("warm-up", simulate_warm_up, _declare_unit_square(0.0), {}),
        _define_network_task("characters", "step", _SGD_INIT, _EPOCHS, is_held_out=True),
        _define_network_task("spirals", "cosine", _SGD_INIT, _ROWS, is_held_out=True),
        _define_network_task("digits", "constant", _SGD_INIT, _WIDTH, is_held_out=True),
        _define_network_task("noisy_digits", "cosine", _SGD_INIT, _EPOCHS, is_held_out=True, is_misleading=True),
    ]
}

CROSSING_TASK_NAMES = ("slow-start", "warm-up")
"""Synthetic tasks whose early losses mislead. They are the worst case for early stopping."""


def estimate_regret_scale(task):
    """Return the fresh-seed losses of the best of all reference trials, and of the median best of 20."""
    space = build_space(task.space)
    rng = np.random.default_rng(0)
    configs = [space.decode_point(point) for point in rng.random((_REFERENCE_TRIAL_COUNT, len(space)))]
    losses = np.nan_to_num([task.curve(params, 9 + index)[-1] for index, params in enumerate(configs)], nan=math.inf)
    evaluate_config = cache(lambda index: task.evaluate_on_fresh_seeds(configs[index]))
    winners = [sample[losses[sample].argmin()] for sample in rng.integers(len(configs), size=(200, 20))]
    fresh_losses = [evaluate_config(index) for index in winners]
    return {"best": min(fresh_losses), "random": float(np.median(fresh_losses))}


if __name__ == "__main__":
    scales = {name: estimate_regret_scale(task) for name, task in TASKS.items()}
    SCALES_PATH.write_text(json.dumps(scales, indent=2) + "\n")
