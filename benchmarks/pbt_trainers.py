"""Small real trainers for PBT, with the wide search ranges of a user who has no prior knowledge.

Each implements hpo's trainer protocol: `train` reports a positive validation `loss`, and `test` uses a separate split.
"""

import pickle
from functools import cache
from typing import ClassVar

import numpy as np
from live_tasks import compute_softmax, declare_int, declare_linear, declare_log
from sklearn import datasets


def create_rng():
    """Create a generator from numpy's global one, which hpo seeds for each trial."""
    return np.random.default_rng(np.random.randint(2**31))


class Trainer:
    """SGD or Adam on one flat weight vector.

    Subclasses define `shapes` (of the layers), `space`, `compute_gradients` and `compute_loss`.
    """

    max_steps = 600
    optimizer = "adam"
    is_held_out = False

    def __init__(self, params):
        rng = create_rng()
        layers = [self.initialize_layer(shape, rng).ravel() for shape in self.shapes]
        self.weights = np.concatenate(layers).astype("f4")
        self.first_moment = np.zeros_like(self.weights)
        self.second_moment = np.zeros_like(self.weights)
        self.step = 0

    def initialize_layer(self, shape, rng):
        return rng.normal(0, shape[0] ** -0.5, shape) if len(shape) == 2 else np.zeros(shape)

    def split_into_layers(self, vector):
        """Return a view of the flat `vector` for each entry of `shapes`."""
        offsets = np.cumsum([np.prod(shape) for shape in self.shapes])
        slices = np.split(vector, offsets[:-1])
        return [view.reshape(shape) for view, shape in zip(slices, self.shapes, strict=True)]

    def train(self, params, steps):
        rng = create_rng()
        gradient = np.zeros_like(self.weights)
        layers = self.split_into_layers(self.weights)
        layer_gradients = self.split_into_layers(gradient)
        with np.errstate(all="ignore"):
            for _ in range(steps):
                self.compute_gradients(layers, layer_gradients, params, rng)
                self.update_weights(gradient, params)
            return {"loss": float(self.compute_loss(layers, "validation", rng))}

    def update_weights(self, gradient, params):
        """Apply one optimizer step in place, with decoupled weight decay."""
        self.step += 1
        lr = params["lr"]
        beta = params.get("momentum", 0.9)
        if self.optimizer == "sgd":
            self.first_moment = beta * self.first_moment + gradient
            update = self.first_moment
        else:
            self.first_moment += (1 - beta) * (gradient - self.first_moment)
            self.second_moment += 0.01 * (gradient * gradient + 1e-16 - self.second_moment)
            bias_correction = (1 - 0.99**self.step) ** 0.5 / (1 - beta**self.step)
            update = self.first_moment / np.sqrt(self.second_moment) * bias_correction
        self.weights *= 1 - lr * params.get("decay", 0.0)
        self.weights -= lr * update
        if self.step % 50 == 0:  # Flush to zero: arithmetic on denormal numbers is very slow.
            for vector in (self.weights, self.first_moment):
                vector[np.abs(vector) < 1e-12] = 0

    def test(self):
        layers = self.split_into_layers(self.weights)
        with np.errstate(all="ignore"):
            return {"loss": float(self.compute_loss(layers, "test", np.random.default_rng(0)))}

    def save(self, directory):
        (directory / "state").write_bytes(pickle.dumps(vars(self)))

    def load(self, directory):
        vars(self).update(pickle.loads((directory / "state").read_bytes()))


class MlpTrainer(Trainer):
    """A network with one hidden ReLU layer. One-dimensional targets are class labels."""

    def forward(self, layers, x, dropout_mask=1.0):
        hidden = np.maximum(x @ layers[0] + layers[1], 0) * dropout_mask
        return hidden, hidden @ layers[2] + layers[3]

    def compute_gradients(self, layers, gradients, params, rng):
        """Backpropagate one minibatch, and write the result into `gradients`."""
        x, y = self.load_splits()["training"]
        batch = (rng.random(params.get("batch", 16)) * len(x)).astype(int)
        x, y = x[batch], y[batch]
        if "noise" in params:
            x = x + params["noise"] * rng.standard_normal(x.shape, "f4")
        dropout = params.get("dropout", 0)
        is_kept = rng.random((len(x), self.shapes[1][0]), "f4") >= dropout if dropout else True
        hidden, output = self.forward(layers, x, is_kept * np.float32(1 / (1 - dropout)))
        if y.ndim == 1:
            output_gradient = compute_softmax(output)
            output_gradient[np.arange(len(y)), y] -= 1
        else:
            output_gradient = output - y
        output_gradient /= len(y)
        hidden_gradient = output_gradient @ layers[2].T * (hidden > 0) / (1 - dropout)
        gradients[0][:] = x.T @ hidden_gradient
        gradients[1][:] = hidden_gradient.sum(axis=0)
        gradients[2][:] = hidden.T @ output_gradient
        gradients[3][:] = output_gradient.sum(axis=0)

    def compute_loss(self, layers, split, rng):
        """Return the cross-entropy of a classifier, or else the mean squared error, on `split`."""
        x, y = self.load_splits()[split]
        _, output = self.forward(layers, x)
        if y.ndim == 1:
            return -np.log(compute_softmax(output)[np.arange(len(y)), y] + 1e-30).mean()
        return np.mean((output - y) ** 2)


def get_mlp_shapes(input_size, hidden_size, output_size):
    return [(input_size, hidden_size), (hidden_size,), (hidden_size, output_size), (output_size,)]


def split_dataset(x, y, training_size, validation_size):
    """Shuffle the rows into training, validation and test splits. The test split takes the remainder."""
    order = np.random.default_rng(0).permutation(len(x))
    split_rows = np.split(order, [training_size, training_size + validation_size])
    x = x.astype("f4")
    if y.ndim == 2:
        y = y.astype("f4")
    split_names = ("training", "validation", "test")
    return {name: (x[rows], y[rows]) for name, rows in zip(split_names, split_rows, strict=True)}


class NoisyLabelTrainer(MlpTrainer):
    """Classifies digits from 300 training images, a fifth of which have random labels."""

    shapes = get_mlp_shapes(64, 48, 10)
    optimizer = "sgd"
    max_steps = 1200
    space: ClassVar = {
        "lr": declare_log(1e-4, 3.0),
        "momentum": declare_linear(0.0, 0.99),
        "decay": declare_log(1e-6, 0.3),
        "dropout": declare_linear(0.0, 0.8),
    }

    @staticmethod
    @cache
    def load_splits():
        x, y = datasets.load_digits(return_X_y=True)
        splits = split_dataset((x - x.mean(axis=0)) / 6, y, 300, 500)
        _, training_labels = splits["training"]
        training_labels[:60] = np.random.default_rng(0).integers(10, size=60)
        return splits


class RegressionTrainer(MlpTrainer):
    """Fits Friedman's first function, with noise."""

    shapes = get_mlp_shapes(10, 48, 1)
    max_steps = 1800
    space: ClassVar = {
        "lr": declare_log(1e-5, 1.0),
        "decay": declare_log(1e-5, 3.0),
        "momentum": declare_linear(0.5, 0.999),
    }

    @staticmethod
    @cache
    def load_splits():
        x, y = datasets.make_friedman1(4000, noise=1.0, random_state=0)
        return split_dataset((x - 0.5) * 3.5, (y[:, None] - y.mean()) / y.std(), 1000, 500)


class CharacterTrainer(MlpTrainer):
    """Predicts a letter from the previous three, in the descriptions of scikit-learn's data sets."""

    shapes = get_mlp_shapes(81, 32, 27)
    space: ClassVar = {
        "lr": declare_log(1e-5, 1.0),
        "decay": declare_log(1e-5, 3.0),
        "momentum": declare_linear(0.0, 0.99),
        "dropout": declare_linear(0.0, 0.7),
        "batch": declare_int(4, 64, log=True),
    }

    @staticmethod
    @cache
    def load_splits():
        dataset_names = ("digits", "wine", "iris", "diabetes", "breast_cancer")
        text = " ".join(getattr(datasets, f"load_{name}")().DESCR for name in dataset_names).lower()
        text = " ".join("".join(char if "a" <= char <= "z" else " " for char in text).split())
        windows = np.lib.stride_tricks.sliding_window_view([max(0, ord(char) - 96) for char in text], 4)
        return split_dataset(np.eye(27)[windows[:, :3]].reshape(len(windows), -1), windows[:, 3], 5000, 800)


class SpiralTrainer(MlpTrainer):
    """Classifies three interleaved spirals, which converges slowly. The loss is the error rate."""

    shapes = get_mlp_shapes(2, 64, 3)
    optimizer = "sgd"
    max_steps = 1200
    space: ClassVar = {"lr": declare_log(1e-5, 10.0), "momentum": declare_linear(0.0, 0.99)}

    @staticmethod
    @cache
    def load_splits():
        rng = np.random.default_rng(0)
        radius = rng.uniform(0.1, 1, 6000)
        labels = rng.integers(3, size=6000)
        angle = 6 * radius + labels * 2 * np.pi / 3 + rng.normal(0, 0.45, 6000)
        points = 3 * radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
        return split_dataset(points, labels, 2000, 600)

    def compute_loss(self, layers, split, rng):
        x, y = self.load_splits()[split]
        _, logits = self.forward(layers, x)
        return np.mean(logits.argmax(axis=1) != y)


class AutoencoderTrainer(MlpTrainer):
    """A denoising autoencoder of digits, with 16 hidden units."""

    shapes = get_mlp_shapes(64, 16, 64)
    space: ClassVar = {"lr": declare_log(1e-6, 1.0), "noise": declare_log(1e-3, 3.0), "decay": declare_log(1e-6, 1.0)}

    @staticmethod
    @cache
    def load_splits():
        x = datasets.load_digits().data
        x = (x - x.mean(axis=0)) / 6
        return split_dataset(x, x, 800, 400)


class ReinforceTrainer(Trainer):
    """REINFORCE with a linear policy. The loss is the mean cost of 16 episodes, or of 2,000 in the test.

    Subclasses define `run_episodes`, which yields for each time step the episodes' features, score functions
    (gradients of the action's log probability) and costs.
    """

    max_steps = 240

    def compute_gradients(self, layers, gradients, params, rng):
        transitions = self.run_episodes(layers[0], 8, params, rng)
        features, score_functions, costs = map(np.array, zip(*transitions, strict=True))
        time_steps = np.arange(len(costs))
        costs_to_go = np.triu(params["discount"] ** np.abs(time_steps - time_steps[:, None])) @ costs
        advantages = costs_to_go - costs_to_go.mean(axis=1, keepdims=True)
        output_gradients = (score_functions * advantages[..., None]).reshape(costs.size, -1)
        gradients[0][:] = features.reshape(costs.size, -1).T @ output_gradients / costs.size

    def compute_loss(self, layers, split, rng):
        episode_count = 2000 if split == "test" else 16
        return np.mean([costs for _, _, costs in self.run_episodes(layers[0], episode_count, {}, rng)])

    def initialize_layer(self, shape, rng):
        return np.zeros(shape)


class PointMassTrainer(ReinforceTrainer):
    """Brings a point mass to rest at the origin under random forces, with a Gaussian policy."""

    shapes = ((4, 2),)
    space: ClassVar = {
        "lr": declare_log(1e-5, 3.0),
        "spread": declare_log(0.01, 3.0),  # The policy's standard deviation.
        "discount": declare_linear(0.0, 1.0),
    }
    _TRANSITION_MATRIX = np.array([[1, 0.1, 0, 0], [-0.1, 1, 0, 0], [0.4, 0, 1, 0], [0, 0.4, 0, 1]])

    def run_episodes(self, weights, episode_count, params, rng):
        state = rng.normal(size=(episode_count, 4))
        policy_std = params.get("spread", 0.1)
        for noise in rng.normal(size=(10, episode_count, 4)):
            previous_state = state
            force = np.tanh(state @ weights + policy_std * noise[:, :2])
            state = state @ self._TRANSITION_MATRIX
            state[:, 2:] += force + 0.1 * noise[:, 2:]
            yield previous_state, noise[:, :2] / policy_std, np.sqrt((state * state).sum(axis=1))


class CliffWalkingTrainer(ReinforceTrainer):
    """Cliff walking on a slippery 4 × 5 grid, with a softmax policy and an entropy bonus."""

    shapes = ((20, 4),)
    is_held_out = True
    space: ClassVar = {
        "lr": declare_log(1e-4, 10.0),
        "entropy": declare_log(1e-5, 1.0),
        "discount": declare_linear(0.5, 0.999),
    }
    _ROWS, _COLUMNS = np.divmod(np.arange(20)[:, None], 5)
    _NEXT_CELL = 5 * np.clip(_ROWS + np.array([1, -1, 0, 0]), 0, 3) + np.clip(_COLUMNS + np.array([0, 0, 1, -1]), 0, 4)
    _NEXT_CELL[4] = 4  # The goal is absorbing.
    _CELL_COST = np.array([1, 4, 4, 4, 0] + [1] * 15)
    _STATE_AFTER_CELL = np.array([0, 0, 0, 0, *range(4, 20)])  # The cliff, cells 1 to 3, resets to the start.

    def run_episodes(self, weights, episode_count, params, rng):
        state = np.zeros(episode_count, dtype=int)
        policy = compute_softmax(weights)
        one_hot = np.eye(20)
        action_cdf = policy.cumsum(axis=1)[:, :3]
        entropy_cost = params.get("entropy", 0) * np.log(policy + 1e-9)
        for action_draw, slip_draw in rng.random((14, 2, episode_count)):
            action = (action_cdf[state] < action_draw[:, None]).sum(axis=1)
            executed_action = np.where(slip_draw < 0.1, (slip_draw * 40).astype(int), action)
            cell = self._NEXT_CELL[state, executed_action]
            costs = self._CELL_COST[cell] + entropy_cost[state, action]
            yield one_hot[state], one_hot[action, :4] - policy[state], costs
            state = self._STATE_AFTER_CELL[cell]


class FactorizationTrainer(Trainer):
    """Completes a noisy rank-4 matrix from a third of its entries, with rank-10 factors."""

    shapes = ((60, 10), (10, 50))
    optimizer = "sgd"
    max_steps = 2400
    is_held_out = True
    space: ClassVar = {
        "lr": declare_log(1e-3, 100.0),
        "decay": declare_log(1e-6, 1.0),
        "momentum": declare_linear(0.0, 0.99),
    }

    @staticmethod
    @cache
    def load_matrix():
        """Return the matrix and a mask of its entries for each split."""
        rng = np.random.default_rng(0)
        matrix = rng.normal(size=(60, 4)) @ rng.normal(size=(4, 50)) / 2 + rng.normal(0, 0.3, (60, 50))
        split_index = np.digitize(rng.random(matrix.shape), [0.33, 0.5])
        masks = {"training": split_index == 0, "validation": split_index == 1, "test": split_index == 2}
        return matrix.astype("f4"), masks

    def compute_gradients(self, layers, gradients, params, rng):
        matrix, masks = self.load_matrix()
        batch_mask = masks["training"] & (rng.random(matrix.shape, "f4") < 0.05)
        residuals = (layers[0] @ layers[1] - matrix) * batch_mask / 50
        gradients[0][:] = residuals @ layers[1].T
        gradients[1][:] = layers[0].T @ residuals

    def compute_loss(self, layers, split, rng):
        matrix, masks = self.load_matrix()
        return np.mean((layers[0] @ layers[1] - matrix)[masks[split]] ** 2)


TRAINERS = {
    "overfitting": NoisyLabelTrainer,
    "regression": RegressionTrainer,
    "characters": CharacterTrainer,
    "spirals": SpiralTrainer,
    "autoencoder": AutoencoderTrainer,
    "steering": PointMassTrainer,
    "cliff": CliffWalkingTrainer,
    "factorisation": FactorizationTrainer,
}


class InMemoryWorker:
    """Trains PBT intervals as a worker does, but keeps the checkpoints in memory, keyed by trial number."""

    def __init__(self, trainer_class):
        self._trainer_class = trainer_class
        self._checkpoints = {}

    def train(self, trial_number, parent_number, params, seed, steps):
        """Train from the checkpoint of `parent_number`, or from scratch if it is None, and return the loss."""
        np.random.seed(seed)
        if parent_number is None:
            trainer = self._trainer_class(params)
        else:
            trainer = pickle.loads(self._checkpoints[parent_number])
        loss = trainer.train(params, steps)["loss"]
        self._checkpoints[trial_number] = pickle.dumps(trainer)
        return loss if np.isfinite(loss) else np.nan

    def test(self, trial_number):
        return pickle.loads(self._checkpoints[trial_number]).test()["loss"]
