import argparse

from model import train
from yacs.config import CfgNode

parser = argparse.ArgumentParser()
parser.add_argument("--opts", nargs=argparse.REMAINDER)
config = CfgNode({"SOLVER": {"BASE_LR": 0.01, "WEIGHT_DECAY": 0.001}, "OUTPUT_DIR": "out"})
if overrides := parser.parse_args().opts:
    config.merge_from_list(overrides)
config.freeze()
train(config.SOLVER.BASE_LR, config.SOLVER.WEIGHT_DECAY, config.OUTPUT_DIR)
