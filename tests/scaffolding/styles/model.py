"""The training that all the scripts here share. Its best learning rate is 0.003, and each script's default is 0.01."""

import math
from pathlib import Path


def train(lr, weight_decay, output_directory, epochs=4):
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    Path(output_directory, "model.pt").write_text(str(lr))
    for epoch in range(1, epochs + 1):
        loss = math.log10(lr / 0.003) ** 2 + weight_decay + 1 / epoch
        print(f"epoch {epoch}: train loss {1 / epoch:.6f}, val loss {loss:.6f}")
