from model import train

LEARNING_RATE = 10**-2
OUTPUT_DIR = "out"


class Config:
    weight_decay = 0.001


train(LEARNING_RATE, Config.weight_decay, OUTPUT_DIR)
