import hydra
from model import train


@hydra.main(config_path="conf", config_name="config")
def main(config):
    train(config.optimizer.lr, config.optimizer.weight_decay * config.optimizer.scale, config.out_dir)


main()
