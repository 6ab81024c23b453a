from model import train
from omegaconf import OmegaConf

config = OmegaConf.merge(OmegaConf.load("config.yaml"), OmegaConf.from_cli())
train(config.optimizer.lr, config.optimizer.weight_decay, config.out_dir)
