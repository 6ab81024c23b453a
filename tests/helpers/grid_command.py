"""A command trial on a grid, with a derived parameter, an environment variable and an output file."""

from helpers.project import SEARCH_MANIFEST

# The trial with x = 3 fails while a file named `busy` exists.
GRID_COMMAND_SOURCE = """
import argparse, os
parser = argparse.ArgumentParser()
for name in ("x", "half", "epochs", "shift"):
    parser.add_argument(f"--{name}", type=float, default=0)
parser.add_argument("--out")
parser.add_argument("--tag")
args = parser.parse_args()
assert args.half == args.x / 2
assert os.environ["MODE"] == "fast"
assert not (args.x == 3 and os.path.exists("busy"))
open(f"{args.out}/model", "w").write(os.environ["HPO_SEED"])
for epoch in range(1, int(args.epochs) + 1):
    print(f"loss={args.shift + 1 / (args.x * epoch)} size={args.x}")
"""
GRID_COMMAND_MANIFEST = SEARCH_MANIFEST | {
    "engine": "grid",
    "trial": {"command": "python train.py --epochs 2 {args} --out={trial_dir}", "env": {"MODE": "fast"}},
    "search_space": {"x": {"values": [1, 2, 3]}, "tag": {"values": ["it's $HOME"]}, "half": {"expr": "x / 2"}},
}
