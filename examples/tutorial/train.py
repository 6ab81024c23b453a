"""The tutorial's script: a small network classifies three spirals. It needs only numpy."""

import argparse
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--momentum", type=float, default=0.9)
parser.add_argument("--hidden-size", type=int, default=32)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output-dir", default="out")
args = parser.parse_args()

data_rng = np.random.default_rng(0)
labels = np.arange(3000) % 3
radius = data_rng.random(3000)
angle = 6 * radius + 2.094 * labels + 0.35 * data_rng.standard_normal(3000)
points = 2 * radius[:, None] * np.column_stack([np.sin(angle), np.cos(angle)])

rng = np.random.default_rng(args.seed)
width = args.hidden_size
weights = [rng.normal(0, 1, (2, width)), np.zeros(width), rng.normal(0, width**-0.5, (width, 3)), np.zeros(3)]
velocities = [np.zeros_like(weight) for weight in weights]


def predict(x):
    hidden = np.maximum(x @ weights[0] + weights[1], 0)
    logits = hidden @ weights[2] + weights[3]
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, exponentials / exponentials.sum(axis=1, keepdims=True)


for epoch in range(1, args.epochs + 1):
    for batch in rng.permutation(2000).reshape(-1, 50):
        hidden, probabilities = predict(points[batch])
        output_gradient = (probabilities - np.eye(3)[labels[batch]]) / len(batch)
        hidden_gradient = output_gradient @ weights[2].T * (hidden > 0)
        gradients = [
            points[batch].T @ hidden_gradient,
            hidden_gradient.sum(axis=0),
            hidden.T @ output_gradient,
            output_gradient.sum(axis=0),
        ]
        for weight, velocity, gradient in zip(weights, velocities, gradients, strict=True):
            velocity[:] = args.momentum * velocity + gradient
            weight -= args.lr * velocity
    probabilities = predict(points[2000:])[1]
    loss = -np.log(probabilities[np.arange(1000), labels[2000:]] + 1e-12).mean()
    accuracy = np.mean(probabilities.argmax(axis=1) == labels[2000:])
    print(f"epoch {epoch}: val_loss={loss:.4f} val_accuracy={accuracy:.3f}")

Path(args.output_dir).mkdir(exist_ok=True)
np.savez(Path(args.output_dir, "model.npz"), *weights)
