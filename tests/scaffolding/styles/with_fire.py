import fire
from model import train


def fit(lr=0.01, weight_decay=0.001, out_dir="out"):
    train(lr, weight_decay, out_dir)


fire.Fire({"fit": fit})
