"""Train gradient-boosted trees on a generated classification problem, with LightGBM."""

import argparse

import lightgbm
from sklearn.datasets import make_classification
from sklearn.model_selection import train_test_split


def parse_args(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learning-rate", type=float, default=0.1)
    parser.add_argument("--num-leaves", type=int, default=31)
    parser.add_argument("--min-data-in-leaf", type=int, default=20)
    parser.add_argument("--feature-fraction", type=float, default=1.0)
    parser.add_argument("--lambda-l2", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def load_data():
    features, labels = make_classification(
        40_000, n_features=40, n_informative=16, n_clusters_per_class=8, flip_y=0.05, random_state=0
    )
    return train_test_split(features, labels, test_size=0.25, random_state=0)


def train(args, data):
    train_features, val_features, train_labels, val_labels = data
    params = {
        "objective": "binary",
        "learning_rate": args.learning_rate,
        "num_leaves": args.num_leaves,
        "min_data_in_leaf": args.min_data_in_leaf,
        "feature_fraction": args.feature_fraction,
        "lambda_l2": args.lambda_l2,
        "seed": args.seed,
        "verbosity": -1,
    }
    train_set = lightgbm.Dataset(train_features, train_labels)
    val_set = train_set.create_valid(val_features, val_labels)
    lightgbm.train(params, train_set, args.rounds, [val_set], ["val"], callbacks=[print_validation_loss])


def print_validation_loss(environment):
    if (environment.iteration + 1) % 20 == 0:
        print(f"round {environment.iteration + 1} val_logloss={environment.evaluation_result_list[0][2]:.5f}")


if __name__ == "__main__":
    train(parse_args(), load_data())
