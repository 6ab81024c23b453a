"""Replacing a module's constants by name."""

import ast

import pytest

from hpo_cli.runtime.constants import replace_constants
from hpo_cli.runtime.notebook import parse_notebook

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("source", "name", "expected"),
    [
        ("LR: float = 1e-3; result = LR", "LR", 7),
        ("epochs, LR = 1, 2; result = epochs + LR", "LR", 8),
        ("LR = 1\nLR = 2\nresult = LR", "LR", 7),
        ("LR = 1\nLR = LR * 2\nresult = LR", "LR", 14),
        ("LR = float('1')\nLR = LR * 2\nresult = LR", "LR", 14),
        ("LR = 1\nresult = []\nfor _ in 'ab':\n result.append(LR)\n LR = 0", "LR", [7, 0]),
        ("LR = 1\ndef read():\n LR = 2\n return LR\nresult = read()", "LR", 2),
        ("class Config:\n lr = 1\nresult = Config.lr", "Config.lr", 7),
        ("params = {'tree': dict(eta=1)}; result = params['tree']['eta']", "params.tree.eta", 7),
        ("params = {}; params['eta'] = 1; result = params['eta']", "params.eta", 7),
        ("params = [('eta', 1)]; result = dict(params)['eta']", "params.eta", 7),
        ("def read(lr=1): return lr\nresult = read()", "read.lr", 7),
    ],
)
def test_constant_is_replaced(source, name, expected):
    tree = ast.parse(source)
    assert replace_constants(tree, {name: 7, "undefined": 0}) == [name]
    namespace = {}
    exec(compile(tree, "train.py", "exec"), namespace)
    assert namespace["result"] == expected


def test_notebook_keeps_percent_signs_that_are_not_magics():
    source = rb'{"cells": [{"cell_type": "code", "source": "%load_ext x\nresult = (7\n% 4)\ntext = \"\"\"\n!a\"\"\""}]}'
    tree = parse_notebook(source, "train.ipynb")
    assert ast.unparse(tree).splitlines()[-3:] == ["pass", "result = 7 % 4", "text = '\\n!a'"]
