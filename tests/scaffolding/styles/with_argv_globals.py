import ast
import sys

from model import train

lr = 0.5
weight_decay = 0.001
out_dir = "out"
for argument in sys.argv[1:]:
    key, text = argument[2:].split("=")
    globals()[key] = text if key == "out_dir" else ast.literal_eval(text)
train(lr, weight_decay, out_dir)
