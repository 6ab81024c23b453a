import wandb
from digits import load_arrays
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier

wandb.init(dir=".", config={"lr": 3e-4, "model": {"hidden": 32}, "epochs": 9})
x, x_val, y, y_val = load_arrays()
model = MLPClassifier([wandb.config.model["hidden"]], learning_rate_init=wandb.config.lr, batch_size=8, random_state=0)
for _ in range(wandb.config.epochs):
    model.partial_fit(x, y, classes=range(10))
    wandb.log({"train/loss": model.loss_, "val/loss": log_loss(y_val, model.predict_proba(x_val))})
