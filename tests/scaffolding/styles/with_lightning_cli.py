import lightning
from lightning.pytorch.cli import LightningCLI
from model import train


class Model(lightning.LightningModule):
    def __init__(self, lr: float = 0.01, weight_decay: float = 0.001):
        super().__init__()
        self.lr = lr
        self.weight_decay = weight_decay


class Trainer(lightning.Trainer):
    def fit(self, model: lightning.LightningModule):
        train(model.lr, model.weight_decay, self.default_root_dir + "/out")


LightningCLI(Model, trainer_class=Trainer)
