"""Trains with a framework's own early stopping, and then scores the saved model in the file `saved_score`.

Usage: `python self_stopping.py RECIPE --lr RATE --out DIRECTORY`. The score is never printed.
"""

import argparse
import os
from pathlib import Path

import numpy as np
from sklearn.datasets import make_regression
from sklearn.model_selection import train_test_split

os.environ["KERAS_BACKEND"] = "torch"

features, targets = make_regression(160, 30, noise=80, random_state=0)
x, x_val, y, y_val = train_test_split(features.astype("float32"), (targets / 150).astype("float32"), random_state=0)


def compute_mse(predictions):
    return float(np.mean((np.ravel(predictions) - y_val) ** 2))


def train_lightgbm(period=1, verbose=True):
    import lightgbm

    params = {"objective": "regression", "learning_rate": args.lr, "min_data_in_leaf": 3, "verbose": -1}
    callbacks = [lightgbm.log_evaluation(period), lightgbm.early_stopping(10, verbose=verbose)]
    data = lightgbm.Dataset(x, y)
    booster = lightgbm.train(params, data, 300, [lightgbm.Dataset(x_val, y_val)], callbacks=callbacks)
    booster.save_model(args.out / "model.txt")
    return compute_mse(lightgbm.Booster(model_file=args.out / "model.txt").predict(x_val))


def train_xgboost_estimator():
    import xgboost

    model = xgboost.XGBRegressor(n_estimators=300, learning_rate=args.lr, max_depth=3, early_stopping_rounds=10)
    model.fit(x, y, eval_set=[(x_val, y_val)], verbose=7)
    model.save_model(args.out / "model.json")
    saved_model = xgboost.XGBRegressor()
    saved_model.load_model(args.out / "model.json")
    return compute_mse(saved_model.predict(x_val)) ** 0.5


def train_xgboost_booster(is_sliced):
    import xgboost

    valid = xgboost.DMatrix(x_val, y_val)
    params = {"eta": args.lr, "max_depth": 3}
    booster = xgboost.train(params, xgboost.DMatrix(x, y), 300, evals=[(valid, "valid")], early_stopping_rounds=10)
    (booster[: booster.best_iteration + 1] if is_sliced else booster).save_model(args.out / "model.json")
    return compute_mse(xgboost.Booster(model_file=args.out / "model.json").predict(valid)) ** 0.5


def train_catboost(**options):
    import catboost

    model = catboost.CatBoostRegressor(300, args.lr, 3, early_stopping_rounds=10, allow_writing_files=False, **options)
    model.fit(x, y, eval_set=(x_val, y_val))
    model.save_model(args.out / "model.cbm")
    return compute_mse(catboost.CatBoostRegressor().load_model(str(args.out / "model.cbm")).predict(x_val)) ** 0.5


def train_keras(restores):
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(args.lr / 10), "mse", metrics=["mae"])
    stopper = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=restores)
    model.fit(x, y, batch_size=40, epochs=60, validation_data=(x_val, y_val), callbacks=[stopper])
    model.save(args.out / "model.keras")
    return compute_mse(keras.saving.load_model(args.out / "model.keras").predict(x_val, verbose=0))


def build_network():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(30, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1), torch.nn.Flatten(0))


def train_lightning(saves_best):
    import lightning
    import torch
    from lightning.pytorch import callbacks, loggers

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = build_network()

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def on_validation_epoch_end(self):
            print(f"val_loss={self.trainer.callback_metrics['val_loss']:.4f}")

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), args.lr / 10)

    checkpoint = callbacks.ModelCheckpoint(args.out, monitor="val_loss" if saves_best else None)
    trainer = lightning.Trainer(
        max_epochs=60,
        callbacks=[callbacks.EarlyStopping("val_loss", patience=3), checkpoint],
        logger=loggers.CSVLogger(args.out),
        enable_progress_bar=False,
    )
    data_sets = (torch.utils.data.TensorDataset(*map(torch.tensor, pair)) for pair in ((x, y), (x_val, y_val)))
    trainer.fit(Regressor(), *(torch.utils.data.DataLoader(data_set, 40) for data_set in data_sets))
    saved_model = Regressor.load_from_checkpoint(checkpoint.best_model_path)
    return compute_mse(saved_model.network(torch.tensor(x_val)).detach().numpy())


def train_transformers():
    import torch
    import transformers

    class Regressor(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = build_network()

        def forward(self, inputs, labels):
            return {"loss": torch.nn.functional.mse_loss(self.network(inputs), labels)}

    training_args = transformers.TrainingArguments(
        args.out,
        learning_rate=args.lr / 10,
        num_train_epochs=60,
        per_device_train_batch_size=40,
        per_device_eval_batch_size=40,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        report_to="none",
    )
    train, val = (
        [{"inputs": row, "labels": float(label)} for row, label in zip(*pair, strict=True)]
        for pair in ((x, y), (x_val, y_val))
    )
    model = Regressor()
    stopper = transformers.EarlyStoppingCallback(3)
    transformers.Trainer(model, training_args, train_dataset=train, eval_dataset=val, callbacks=[stopper]).train()
    return compute_mse(model.network(torch.tensor(x_val)).detach().numpy())


RECIPES = {
    "lightgbm": train_lightgbm,
    "lightgbm-sparse-log": lambda: train_lightgbm(period=4, verbose=False),
    "xgboost-estimator": train_xgboost_estimator,
    "xgboost-all-trees": lambda: train_xgboost_booster(is_sliced=False),
    "xgboost-sliced": lambda: train_xgboost_booster(is_sliced=True),
    "catboost": lambda: train_catboost(verbose=7),
    "catboost-all-trees": lambda: train_catboost(use_best_model=False),
    "keras": lambda: train_keras(restores=True),
    "keras-last-weights": lambda: train_keras(restores=False),
    "lightning": lambda: train_lightning(saves_best=True),
    "lightning-last-checkpoint": lambda: train_lightning(saves_best=False),
    "transformers": train_transformers,
}

parser = argparse.ArgumentParser()
parser.add_argument("recipe", choices=RECIPES)
parser.add_argument("--lr", type=float, default=0.3)
parser.add_argument("--out", type=Path, default=Path())
args = parser.parse_args()
(args.out / "saved_score").write_text(repr(RECIPES[args.recipe]()))
