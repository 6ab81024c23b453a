"""Cross-validated accuracy on scikit-learn's small digits."""

import os

from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

MODELS = {"svm": SVC, "neighbours": KNeighborsClassifier, "forest": RandomForestClassifier}
IMAGES, LABELS = load_digits(return_X_y=True)  # Loaded once for each worker, not once for each trial.


def objective(params):
    model = MODELS[params.pop("model")](**params)  # Only the chosen model's parameters are present.
    folds = StratifiedKFold(3, shuffle=True, random_state=int(os.environ["HPO_SEED"]))
    return {"accuracy": cross_val_score(model, IMAGES, LABELS, cv=folds).mean()}
