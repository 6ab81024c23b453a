import argparse

import lightgbm
from digits import load_arrays

parser = argparse.ArgumentParser()
parser.add_argument("--learning_rate", type=float, default=0.02)
parser.add_argument("--num_leaves", type=int, default=15)
parser.add_argument("--rounds", type=int, default=30)
args = parser.parse_args()

x, x_val, y, y_val = load_arrays()
train, valid = lightgbm.Dataset(x, y), lightgbm.Dataset(x_val, y_val)
params = {
    "objective": "multiclass",
    "num_class": 10,
    "learning_rate": args.learning_rate,
    "num_leaves": args.num_leaves,
}
lightgbm.train(params, train, args.rounds, [train, valid], callbacks=[lightgbm.log_evaluation()])
