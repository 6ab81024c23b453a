import typer
from model import train


def main(lr: float = 0.01, weight_decay: float = 0.001, out_dir: str = "out"):
    train(lr, weight_decay, out_dir)


typer.run(main)
