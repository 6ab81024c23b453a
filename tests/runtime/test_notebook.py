"""Running a notebook's cells without a kernel."""

import json
import os

import pytest

from hpo_cli.runtime.notebook import add_result_display, parse_notebook


@pytest.fixture
def run_cells(tmp_path, monkeypatch):
    """Provide a function that runs code cells in `tmp_path`, and returns their variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def execute_cells(*cells):
        source = json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]})
        tree = parse_notebook(source.encode(), "train.ipynb")
        add_result_display(tree)
        variables = {}
        exec(compile(tree, "train.ipynb", "exec"), variables)
        return variables

    return execute_cells


@pytest.mark.parametrize(
    "cells",
    [
        ["!printf 7 > value", "result = open('value').read()"],
        ["%%bash\nprintf 7 > value", "result = open('value').read()"],
        ["%%writefile values.py\nresult = '7'", "%run values.py"],
        ["%time result = '7'"],
        ["!mkdir 7\n%cd 7", "import pathlib\nresult = pathlib.Path.cwd().name"],
        ["%env VALUE=7", "import os\nresult = os.environ['VALUE']"],
        ["result = '7'", "%%javascript\nresult = 8"],
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_magic_is_translated_or_skipped(run_cells, cells):
    assert run_cells(*cells)["result"] == "7"


def test_final_number_of_a_cell_is_printed_as_a_metric(run_cells, capsys):
    run_cells("val_loss = 0.5\nval_loss", "val_loss;", "'text'")
    assert capsys.readouterr().out == "val_loss=0.5\n"
