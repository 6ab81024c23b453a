import argparse

from model import train

parser = argparse.ArgumentParser()
parser.add_argument("-o", "--out-dir", default="out")
subparser = parser.add_subparsers(required=True).add_parser("fit")
subparser.add_argument("-l", "--lr", type=float, default=0.5)
subparser.add_argument("-wd", type=float, default=0.001)
args = parser.parse_args()
train(args.lr, args.wd, args.out_dir)
