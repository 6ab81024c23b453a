#!/bin/sh
python with_argparse.py -o "${OUT_DIR:-out}" fit --lr "${LR:-0.01}" -wd "${WD:-0.001}"
