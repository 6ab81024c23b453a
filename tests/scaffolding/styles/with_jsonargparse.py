from jsonargparse import auto_cli
from model import train


def fit(lr: float = 0.01, weight_decay: float = 0.001, out_dir: str = "out"):
    train(lr, weight_decay, out_dir)


auto_cli(fit)
