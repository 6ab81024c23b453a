from absl import app, flags
from model import train

LEARNING_RATE = flags.DEFINE_float("learning_rate", 0.01, "")
WEIGHT_DECAY = flags.DEFINE_float("weight_decay", 0.001, "")
WORK_DIRECTORY = flags.DEFINE_string("workdir", "out", "")

app.run(lambda _: train(LEARNING_RATE.value, WEIGHT_DECAY.value, WORK_DIRECTORY.value))
