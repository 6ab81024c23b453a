import argparse
import json
import tomllib
from pathlib import Path

import yaml
from model import train

parser = argparse.ArgumentParser()
parser.add_argument("--config", type=Path, default="config.yaml")
path = parser.parse_args().config
config = {".yaml": yaml.safe_load, ".json": json.loads, ".toml": tomllib.loads}[path.suffix](path.read_text())
train(float(config["optimizer"]["lr"]), config["optimizer"]["weight_decay"], config["out_dir"])
