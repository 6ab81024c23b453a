"""The digest of a callable changes with its code and data, and with nothing else."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.project import replace_text
from hpo_cli.api.pickling import pickle_callable

SOURCE = """
import dataclasses, enum, functools
import numpy as np

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass
class Config:
    scale: float = 2.0
    def apply(self, value):
        return self.scale * value

@functools.cache
def load_weights(size=3):
    return np.ones(size)

config = Config()
data = np.arange(20_000.0).reshape(100, 200)
names = {"alpha", "beta", "gamma", "delta"}
unused = 1

def create_objective(offset):
    def objective(params):
        if params["name"] in names and params["name"] not in {"x", "y", "z"}:
            return config.apply(data.sum() + offset) + load_weights().sum() + Mode.FAST.value
        return objective(params | {"name": "alpha"})
    return objective

target = create_objective(5)
"""
DATA = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from([0.0, 1.0, "", "1", b"1"]),
    lambda items: st.lists(items, max_size=3) | st.tuples(items) | st.dictionaries(st.sampled_from("ab"), items),
    max_leaves=4,
)


def get_digest(target):
    return pickle_callable(target).header.digest


def get_source_digest(source, file_name="cell"):
    namespace = {"__name__": "__main__"}
    exec(compile(source, file_name, "exec"), namespace)
    return get_digest(namespace["target"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("FAST = 1", "FAST = 2"),
        ("Config()", "Config(3.0)"),
        ("self.scale * value", "self.scale + value"),
        ("size=3", "size=4"),
        ("np.ones", "np.zeros"),
        ("(100, 200)", "(200, 100)"),
        ("unused = 1", "data[50, 50] = 0"),
        ('"delta"', '"epsilon"'),
        ("create_objective(5)", "create_objective(5.0)"),
    ],
)
def test_edit_changes_digest(old, new):
    assert get_source_digest(replace_text(SOURCE, old, new)) != get_source_digest(SOURCE)


def test_position_comments_and_unused_variables_are_ignored():
    edited_source = "\n\n# A comment.\n" + replace_text(SOURCE, "unused = 1", "unused = 2")
    assert get_source_digest(edited_source, "another cell") == get_source_digest(SOURCE)


@pytest.mark.slow
def test_digest_is_stable_across_processes_and_calls():
    main_block = """
        from hpo_cli.api.pickling import pickle_callable
        print(*{pickle_callable(target).header.digest for _ in range(2)})
    """
    command = [sys.executable, "-c", SOURCE + textwrap.dedent(main_block)]
    outputs = [subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert len(set(b"".join(outputs).split())) == 1


@settings(max_examples=200, derandomize=True, deadline=None)
@given(DATA, DATA)
def test_digests_are_equal_exactly_for_equal_data(first, second):
    assert (get_digest([first, first]) == get_digest([second, eval(repr(second))])) == (repr(first) == repr(second))


def test_long_lists_of_records():
    def create_records(last_item):
        return [{"tokens": [index, (index, "text")]} for index in range(100)] + [{"tokens": [last_item]}]

    cyclic_list = [0] * 100
    cyclic_list.append(cyclic_list)
    last_items = [1, 1.0, [1], {1}, {(1, 2): 3}, np.ones(2), np.ones((1, 2)), cyclic_list]
    digests = [get_digest(create_records(item)) for item in last_items]
    assert len(set(digests)) == len(last_items)
    assert [get_digest(create_records(item)) for item in last_items] == digests


def test_array_views_are_hashed_by_their_elements():
    matrix = np.arange(16.0).reshape(4, 4)
    views = [matrix, matrix.T, matrix[:, ::2], matrix[:, 1::2], matrix.view(np.int64)]
    assert len(set(map(get_digest, views))) == len(views)


@pytest.mark.slow
def test_tensors_are_hashed_by_their_elements():
    import torch

    def create_model(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(3, 2).bfloat16(), torch.arange(6)[::2], torch.tensor(1.0), torch.empty(0)

    models = [create_model(0), create_model(0), create_model(1)]
    assert get_digest(models[0]) == get_digest(models[1]) != get_digest(models[2])
