"""Merging parameters into a copy of the script's YAML or JSON config file."""

import json

import yaml

from helpers.commands import tune_command
from helpers.project import UNIT_RANGE
from hpo_cli.worker.config_file import merge_config


def test_script_receives_merged_config(project):
    project.write_file("base.yaml", "optim: {lr: 1.0, name: sgd}\nepochs: 3\n")
    source = """
        import sys, yaml
        config = yaml.safe_load(open(sys.argv[2]))
        assert config["optim"]["name"] == "off"
        assert config["epochs"] == 3
        print("loss:", config["optim"]["lr"] * 1)
    """
    trial = {"config": "base.yaml", "args": {"optim.name": "off"}}
    space = {"optim.lr": {"values": [1e-5]}}
    result = tune_command(project, source, "python train.py --config {config_file}", trial=trial, search_space=space)
    assert result.best.value == 1e-5


def test_yaml_merge_changes_only_named_keys(project):
    text = "base: &b {lr: 1, eps: 1e-8, id: '1e-5'}\nhead: *b\ntail: {<<: *b}\nlayers: [{n: 1}, {n: 2}]\na.b: 0\n"
    params = {"head.lr": 2, "tail.lr": 3, "layers.1.n": 4, "a.b": 5, "new.key": 6}
    merged = merge_config(project.write_file("config.yaml", text), params)
    config = yaml.safe_load(merged)
    assert [config[section]["lr"] for section in ("base", "head", "tail")] == [1, 2, 3]
    assert config["layers"] == [{"n": 1}, {"n": 4}]
    assert config["a.b"] == 5
    assert config["new"] == {"key": 6}
    assert "eps: 1e-8" in merged
    assert "id: '1e-5'" in merged


def test_json_merge_changes_only_named_keys(project):
    path = project.write_file("config.json", {"a": {"b": 1e-8, "c": "on"}})
    assert json.loads(merge_config(path, {"a.d": None})) == {"a": {"b": 1e-8, "c": "on", "d": None}}


def test_yaml_merge_propagates_through_anchors(project):
    text = "lr: &lr 0.1\na: {lr: *lr}\nb: {lr: *lr}\nbase: &base {n: 1, m: 1}\nhead: *base\ntail: {<<: *base}\n"
    params = {"lr": 0.5, "b.lr": 0.7, "base.n": 2, "tail.m": 3}
    merged = merge_config(project.write_file("config.yaml", text), params)
    assert yaml.safe_load(merged) == {
        "lr": 0.5,
        "a": {"lr": 0.5},
        "b": {"lr": 0.7},
        "base": {"n": 2, "m": 1},
        "head": {"n": 2, "m": 1},
        "tail": {"n": 2, "m": 3},
    }


def test_unknown_config_key_suggests_closest_match(project):
    project.write_file("base.yaml", "optim: {lr: 0.1, decay: 0}\n")
    trial = {"command": "python train.py {config_file}", "config": "base.yaml"}
    space = {"optim.learning_rate": UNIT_RANGE, "optim.decai": UNIT_RANGE}
    project.write_experiment("", trial=trial, search_space=space)
    error = project.run_cli("validate", "hpo.yaml", exit_code=2).stderr
    assert "did you mean `optim.lr`" in error
    assert "did you mean `optim.decay`" in error
    assert "add it to base.yaml" in error
