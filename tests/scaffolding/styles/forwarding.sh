#!/bin/sh
export PYTHONPATH=.
exec python with_typer.py --lr 0.01 "$@"
