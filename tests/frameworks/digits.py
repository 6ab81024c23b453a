"""scikit-learn's 8×8 digits, for the scripts beside this file."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load_arrays():
    images, labels = load_digits(return_X_y=True)
    return train_test_split((images / 16).astype("float32"), labels, random_state=0)


def build_loaders():
    import torch

    x, x_val, y, y_val = map(torch.tensor, load_arrays())
    return [torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*pair), 64) for pair in ((x, y), (x_val, y_val))]
