import argparse
import os

from digits import load_arrays

os.environ["KERAS_BACKEND"] = "torch"
import keras

parser = argparse.ArgumentParser()
parser.add_argument("--learning-rate", type=float, default=3e-4)
parser.add_argument("--dropout", type=float, default=0.3)
parser.add_argument("--epochs", type=int, default=9)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

keras.utils.set_random_seed(args.seed)
x, x_val, y, y_val = load_arrays()
layers = [keras.layers.Dense(32, "relu"), keras.layers.Dropout(args.dropout), keras.layers.Dense(10, "softmax")]
model = keras.Sequential(layers)
model.compile(keras.optimizers.Adam(args.learning_rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=128, epochs=args.epochs, validation_data=(x_val, y_val))
