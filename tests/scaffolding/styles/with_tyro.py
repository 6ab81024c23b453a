from dataclasses import dataclass, field

import tyro
from model import train


@dataclass
class OptimizerConfig:
    lr: float = 0.01
    weight_decay: float = 0.001


@dataclass
class Config:
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    out_dir: str = "out"


config = tyro.cli(Config)
train(config.optimizer.lr, config.optimizer.weight_decay, config.out_dir)
