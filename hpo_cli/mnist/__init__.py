"""The built-in MNIST trainer. Importing this package, or its `data` module, does not import torch."""
