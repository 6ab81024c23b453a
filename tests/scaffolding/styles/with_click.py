import click
from model import train


@click.group()
@click.option("--weight-decay", default=0.001)
@click.pass_context
def run_group(context, weight_decay):
    context.obj = weight_decay


@run_group.command()
@click.option("--lr", default=0.01)
@click.option("--out-dir", default="out")
@click.pass_obj
def fit(weight_decay, lr, out_dir):
    train(lr, weight_decay, out_dir)


run_group()
