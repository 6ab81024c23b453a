#!/bin/sh
export PYTHONPATH=.
python with_argparse.py fit --lr 0.01
