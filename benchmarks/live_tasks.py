"""Tuning tasks that train a real model in well under 0.1 s, over typical search ranges.

Each task maps `params` and a `seed` to a validation loss, which is NaN if training diverged. A task's
registered name determines its seeds and is its key in live_scales.json.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import ElasticNet
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import PolynomialFeatures
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor


@dataclass(frozen=True)
class LiveTask:
    """A training function and its search space. No default of hpo was tuned on a held-out task."""

    train: Callable
    space: dict
    is_held_out: bool


TASKS = {}


def register_task(name, *, is_held_out=False, **space):
    """Return a decorator that adds a training function to `TASKS`, with the search space `space`."""

    def register_function(function):
        TASKS[name] = LiveTask(function, space, is_held_out)
        return function

    return register_function


def declare_log(low, high):
    return {"min": low, "max": high, "log": True}


def declare_linear(low, high):
    return {"min": low, "max": high}


def declare_int(low, high, log=False):
    return {"type": "int", "min": low, "max": high, "log": log}


def declare_choice(*values):
    return {"values": list(values)}


@cache
def load_dataset(name, train_size):
    """Return standardized features and targets: `train_size` training rows and up to 400 validation rows."""
    if name == "friedman":
        x, y = datasets.make_friedman1(900, noise=1.0, random_state=0)
    elif name == "moons":
        x, y = datasets.make_moons(900, noise=0.25, random_state=0)
    else:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    x = (x - x.mean(axis=0)) / (x.std(axis=0) + 0.1 * x.std(axis=0).mean())
    if y.dtype.kind == "f":
        y = (y - y.mean()) / y.std()
    order = np.random.default_rng(0).permutation(len(y))
    x, y = x[order], y[order]
    validation_rows = slice(train_size, train_size + 400)
    return x[:train_size], y[:train_size], x[validation_rows], y[validation_rows]


def compute_validation_mse(model, dataset_name, train_size):
    """Fit the scikit-learn `model` and return its mean squared error on the validation rows."""
    x, y, x_val, y_val = load_dataset(dataset_name, train_size)
    return float(np.mean((model.fit(x, y).predict(x_val) - y_val) ** 2))


def compute_softmax(logits):
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def train_mlp(params, seed, x, y, x_val, y_val, steps=80):
    """Train a network with one hidden layer by SGD or Adam, and return its validation loss.

    Integer targets `y` are class labels, scored by cross-entropy. Other targets are scored by squared error.
    """
    rng = np.random.default_rng(seed)
    is_classifier = y.dtype.kind == "i"
    is_tanh = params.get("activation") == "tanh"
    targets = np.eye(y.max() + 1)[y] if is_classifier else y.reshape(len(y), -1)
    layer_sizes = [x.shape[1], params.get("hidden", 32), targets.shape[1]]
    init_scale = params.get("init", 1.0)
    weights = [rng.normal(0, init_scale / np.sqrt(layer_sizes[i]), layer_sizes[i : i + 2]) for i in (0, 1)]
    weights += [np.zeros(size) for size in layer_sizes[1:]]
    first_moments = [0.0] * 4
    second_moments = [0.0] * 4

    def forward(inputs, dropout):
        hidden = inputs @ weights[0] + weights[2]
        hidden = np.tanh(hidden) if is_tanh else np.maximum(hidden, 0)
        dropout_mask = (rng.random(hidden.shape) >= dropout) / (1 - dropout) if dropout else 1.0
        output = (hidden * dropout_mask) @ weights[1] + weights[3]
        return hidden, dropout_mask, compute_softmax(output) if is_classifier else output

    for step in range(1, steps + 1):
        batch = rng.integers(len(x), size=params.get("batch", 32))
        hidden, dropout_mask, output = forward(x[batch], params.get("dropout", 0))
        output_gradient = (output - targets[batch]) / len(batch)
        activation_derivative = 1 - hidden**2 if is_tanh else hidden > 0
        hidden_gradient = output_gradient @ weights[1].T * dropout_mask * activation_derivative
        gradients = [
            x[batch].T @ hidden_gradient,
            (hidden * dropout_mask).T @ output_gradient,
            hidden_gradient.sum(axis=0),
            output_gradient.sum(axis=0),
        ]
        for i, loss_gradient in enumerate(gradients):
            gradient = loss_gradient + params.get("decay", 0) * weights[i]
            if params.get("optimizer", "adam") == "sgd":
                first_moments[i] = params.get("momentum", 0) * first_moments[i] + gradient
                update = first_moments[i]
            else:
                beta1 = params.get("beta1", 0.9)
                first_moments[i] = beta1 * first_moments[i] + (1 - beta1) * gradient
                second_moments[i] = 0.99 * second_moments[i] + 0.01 * gradient**2
                denominator = np.sqrt(second_moments[i] / (1 - 0.99**step)) + 1e-8
                update = first_moments[i] / (1 - beta1**step) / denominator
            weights[i] = weights[i] - params["lr"] * update

    _, _, output = forward(x_val, 0)
    if is_classifier:
        return float(-np.log(output[np.arange(len(y_val)), y_val]).mean())
    return float(np.mean((output - y_val.reshape(len(y_val), -1)) ** 2))


@register_task("svc", C=declare_log(1e-3, 1e4), gamma=declare_log(1e-6, 10.0))
def train_svc(params, seed):
    x, y, x_val, y_val = load_dataset("moons", 150)
    margins = SVC(**params, max_iter=5000).fit(x, y).decision_function(x_val) * (2 * y_val - 1)
    return float(np.maximum(1 - margins, 0).mean())


@register_task("svr", C=declare_log(1e-2, 1e3), gamma=declare_log(1e-4, 10.0), epsilon=declare_log(1e-3, 1.0))
def train_svr(params, seed):
    return compute_validation_mse(SVR(**params, max_iter=3000), "friedman", 150)


@register_task(
    "sgd_classifier",
    lr=declare_log(1e-4, 10.0),
    momentum=declare_linear(0.0, 0.99),
    decay=declare_log(1e-6, 1.0),
    hidden=declare_int(8, 64, log=True),
    batch=declare_choice(8, 16, 32, 64),
)
def train_sgd_classifier(params, seed):
    return train_mlp(params | {"optimizer": "sgd"}, seed, *load_dataset("digits", 300), steps=60)


@register_task(
    "adam_regressor",
    lr=declare_log(1e-5, 1.0),
    beta1=declare_linear(0.5, 0.999),
    decay=declare_log(1e-6, 1.0),
    init=declare_log(0.01, 10.0),
    dropout=declare_linear(0.0, 0.7),
)
def train_adam_regressor(params, seed):
    return train_mlp(params, seed, *load_dataset("friedman", 300))


@register_task(
    "kernel_ridge",
    alpha=declare_log(1e-6, 1e3),
    gamma=declare_log(1e-5, 10.0),
    kernel=declare_choice("rbf", "laplacian", "poly"),
    degree=declare_int(1, 5) | {"when": {"kernel": "poly"}},
)
def train_kernel_ridge(params, seed):
    return compute_validation_mse(KernelRidge(**params), "friedman", 150)


@register_task(
    "tree",
    max_depth=declare_int(1, 20),
    min_samples_leaf=declare_int(1, 64, log=True),
    max_features=declare_linear(0.1, 1.0),
    ccp_alpha=declare_log(1e-5, 0.1),
)
def train_tree(params, seed):
    """Train a decision tree. The optimum of `max_features` is at its upper bound."""
    return compute_validation_mse(DecisionTreeRegressor(**params, random_state=seed), "friedman", 500)


@register_task(
    "boosting",
    learning_rate=declare_log(1e-3, 1.0),
    max_depth=declare_int(1, 8),
    subsample=declare_linear(0.2, 1.0),
    min_samples_leaf=declare_int(1, 40, log=True),
)
def train_boosting(params, seed):
    model = GradientBoostingRegressor(n_estimators=15, **params, random_state=seed)
    return compute_validation_mse(model, "friedman", 150)


@register_task(
    "any_optimizer",
    optimizer=declare_choice("sgd", "adam"),
    lr=declare_log(1e-5, 10.0),
    momentum=declare_linear(0.0, 0.99) | {"when": {"optimizer": "sgd"}},
    beta1=declare_linear(0.5, 0.99) | {"when": {"optimizer": "adam"}},
    activation=declare_choice("relu", "tanh"),
    decay=declare_log(1e-6, 1.0),
)
def train_with_any_optimizer(params, seed):
    return train_mlp(params, seed, *load_dataset("moons", 300))


@register_task(
    "neighbours",
    k=declare_int(1, 100, log=True),
    components=declare_int(2, 60, log=True),
    weights=declare_choice("uniform", "distance"),
)
def train_nearest_neighbors(params, seed):
    x, y, x_val, y_val = load_dataset("digits", 200)
    pca = PCA(params["components"], svd_solver="covariance_eigh").fit(x)
    model = KNeighborsClassifier(params["k"], weights=params["weights"], algorithm="brute")
    model.fit(pca.transform(x), y)
    return float(np.mean((model.predict_proba(pca.transform(x_val)) - np.eye(10)[y_val]) ** 2))


@register_task(
    "policy_gradient",
    lr=declare_log(1e-3, 100.0),
    entropy=declare_log(1e-4, 1.0),
    baseline=declare_linear(0.0, 0.99),
    batch=declare_int(4, 64, log=True),
)
def train_policy_gradient(params, seed):
    """Run REINFORCE on a contextual bandit with noisy rewards, and return the error rate on a random sample."""
    rng = np.random.default_rng(seed)
    x, y, x_val, y_val = load_dataset("digits", 1000)
    weights = np.zeros((64, 10))
    baseline = 0.0
    for _ in range(min(150, 2400 // params["batch"])):
        batch = rng.integers(len(x), size=params["batch"])
        policy = compute_softmax(x[batch] @ weights) + 1e-12
        actions = np.minimum((policy.cumsum(axis=1) < rng.random((len(batch), 1))).sum(axis=1), 9)
        rewards = (actions == y[batch]) + rng.normal(0, 0.3, len(batch))
        negative_entropy = (policy * np.log(policy)).sum(axis=1, keepdims=True)
        entropy_gradient = -policy * (np.log(policy) - negative_entropy)
        reward_gradient = (np.eye(10)[actions] - policy) * (rewards - baseline)[:, None]
        logit_gradient = reward_gradient + params["entropy"] * entropy_gradient
        weights += params["lr"] * x[batch].T @ logit_gradient / len(batch)
        baseline = params["baseline"] * baseline + (1 - params["baseline"]) * rewards.mean()
    sample = rng.integers(len(x_val), size=200)
    return float(np.mean((x_val[sample] @ weights).argmax(axis=1) != y_val[sample]))


@register_task(
    "factorisation",
    is_held_out=True,
    lr=declare_log(1e-4, 1.0),
    penalty=declare_log(1e-4, 100.0),
    rank=declare_int(1, 32, log=True),
    init=declare_log(1e-3, 3.0),
)
def train_factorization(params, seed):
    """Complete a noisy rank-4 matrix from 35% of its entries, and return the squared error on the others."""
    data_rng = np.random.default_rng(0)
    matrix = data_rng.normal(size=(60, 4)) @ data_rng.normal(size=(4, 50)) + data_rng.normal(0, 0.5, (60, 50))
    is_observed = data_rng.random(matrix.shape) < 0.35
    rng = np.random.default_rng(seed)
    row_factors = rng.normal(0, params["init"], (60, params["rank"]))
    column_factors = rng.normal(0, params["init"], (params["rank"], 50))
    for _ in range(80):
        residuals = (row_factors @ column_factors - matrix) * is_observed
        row_gradient = residuals @ column_factors.T + params["penalty"] * row_factors
        column_gradient = row_factors.T @ residuals + params["penalty"] * column_factors
        row_factors = row_factors - params["lr"] * row_gradient
        column_factors = column_factors - params["lr"] * column_gradient
    return float(np.mean((row_factors @ column_factors - matrix)[~is_observed] ** 2))


@cache
def load_character_dataset(context_length):
    """Return training and validation rows that predict a letter from the `context_length` letters before it."""
    text = " ".join(loader().DESCR for loader in (datasets.load_digits, datasets.load_wine)).lower()
    text = " ".join(text.split())
    codes = np.array([ord(char) - 96 if char.isalpha() and char.isascii() else 0 for char in text])
    windows = np.random.default_rng(0).permutation(np.lib.stride_tricks.sliding_window_view(codes, 6))
    x = np.eye(27)[windows[:, -1 - context_length : -1]].reshape(len(windows), -1)
    y = windows[:, -1]
    return x[400:], y[400:], x[:400], y[:400]


@register_task(
    "character_model",
    is_held_out=True,
    lr=declare_log(1e-4, 1.0),
    decay=declare_log(1e-7, 0.1),
    hidden=declare_int(8, 64, log=True),
    context=declare_int(1, 5),
    dropout=declare_linear(0.0, 0.6),
)
def train_character_model(params, seed):
    return train_mlp(params, seed, *load_character_dataset(params["context"]), steps=70)


@register_task(
    "elastic_net",
    is_held_out=True,
    alpha=declare_log(1e-5, 10.0),
    l1_ratio=declare_linear(0.01, 1.0),
    degree=declare_choice(1, 2),
)
def train_elastic_net(params, seed):
    x, y, x_val, y_val = load_dataset("friedman", 100)
    features = PolynomialFeatures(params["degree"]).fit(x)
    model = ElasticNet(params["alpha"], l1_ratio=params["l1_ratio"], max_iter=200)
    model.fit(features.transform(x), y)
    return float(np.mean((model.predict(features.transform(x_val)) - y_val) ** 2))


@register_task(
    "autoencoder",
    lr=declare_log(1e-4, 1.0),
    momentum=declare_linear(0.0, 0.99),
    init=declare_log(0.01, 10.0),
    activation=declare_choice("relu", "tanh"),
    batch=declare_choice(8, 16, 32, 64),
)
def train_autoencoder(params, seed):
    x, _, x_val, _ = load_dataset("wine", 100)
    return train_mlp(params | {"optimizer": "sgd", "hidden": 6}, seed, x, x, x_val, x_val)


@register_task(
    "forest",
    is_held_out=True,
    n_estimators=declare_int(2, 16),
    max_features=declare_linear(0.1, 1.0),
    min_samples_leaf=declare_int(1, 30, log=True),
    max_depth=declare_int(2, 16),
)
def train_forest(params, seed):
    """Train extremely randomized trees. The optimum of `n_estimators` is at its upper bound."""
    return compute_validation_mse(ExtraTreesRegressor(**params, random_state=seed), "friedman", 200)


@register_task(
    "sgd_regressor",
    is_held_out=True,
    lr=declare_log(1e-4, 1.0),
    momentum=declare_linear(0.5, 0.99),
    decay=declare_log(1e-6, 0.1),
    hidden=declare_int(8, 128, log=True),
)
def train_sgd_regressor(params, seed):
    return train_mlp(params | {"optimizer": "sgd"}, seed, *load_dataset("friedman", 300), steps=100)


@register_task(
    "adam_classifier",
    is_held_out=True,
    lr=declare_log(1e-5, 0.3),
    decay=declare_log(1e-6, 0.1),
    dropout=declare_linear(0.0, 0.5),
    hidden=declare_choice(16, 32, 64),
    activation=declare_choice("relu", "tanh"),
)
def train_adam_classifier(params, seed):
    return train_mlp(params, seed, *load_dataset("digits", 200), steps=50)
