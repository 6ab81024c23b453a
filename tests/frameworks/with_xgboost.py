import argparse

import xgboost
from digits import load_arrays

parser = argparse.ArgumentParser()
parser.add_argument("--eta", type=float, default=0.03)
parser.add_argument("--max_depth", type=int, default=3)
parser.add_argument("--rounds", type=int, default=30)
args = parser.parse_args()

x, x_val, y, y_val = load_arrays()
train, valid = xgboost.DMatrix(x, y), xgboost.DMatrix(x_val, y_val)
params = {"objective": "multi:softprob", "num_class": 10, "eta": args.eta, "max_depth": args.max_depth}
xgboost.train(params, train, args.rounds, evals=[(train, "train"), (valid, "valid")])
