"""Train a forest on scikit-learn's digits, and measure its prediction latency for a single image."""

import timeit

from sklearn.datasets import load_digits
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.model_selection import train_test_split

TRAIN_X, VAL_X, TRAIN_Y, VAL_Y = train_test_split(*load_digits(return_X_y=True), test_size=0.4, random_state=0)
FOREST_CLASSES = {"random": RandomForestClassifier, "extra": ExtraTreesClassifier}


def objective(params):
    forest = FOREST_CLASSES[params["kind"]](params["trees"], max_depth=params["depth"], max_features=params["features"])
    forest.fit(TRAIN_X, TRAIN_Y)
    seconds = min(timeit.repeat(lambda: forest.predict(VAL_X[:1]), number=1, repeat=10))
    return {"accuracy": forest.score(VAL_X, VAL_Y), "latency_ms": 1000 * seconds}
