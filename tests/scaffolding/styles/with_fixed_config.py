import configparser

from model import train

config = configparser.ConfigParser()
config.read("config.ini")
train(config.getfloat("optimizer", "lr"), config.getfloat("optimizer", "weight_decay"), config["paths"]["out_dir"])
