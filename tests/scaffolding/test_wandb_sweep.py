"""`hpo import`, which converts a wandb sweep file to a manifest."""

import pytest
import yaml

from hpo_cli.manifest.loading import load_manifest_file
from hpo_cli.scaffolding.wandb_sweep import import_sweep
from hpo_cli.worker.template import expand_arguments, split_command

SWEEP_YAML = """
program: train.py
entity: someone
method: bayes
run_cap: 12
metric: {name: val/acc, goal: maximize, target: 0.99}
early_terminate: {type: hyperband, max_iter: 27, s: 2}
command: ["${env}", "${interpreter}", "${program}", "{}", "${args_no_boolean_flags}"]
parameters:
  amp: {value: true}
  "on": {value: "1e-5"}
  optim: {parameters: {lr: {distribution: log_uniform_values, min: 1e-5, max: 0.1}}}
"""


def test_sweep_is_detected_and_imported(project):
    project.write_file("sweep.yaml", SWEEP_YAML)
    assert "hpo import sweep.yaml" in project.run_cli("validate", "sweep.yaml", exit_code=2).stderr
    process = project.run_cli("import", "sweep.yaml")
    assert "`entity` has no counterpart" in process.stderr
    manifest = yaml.safe_load(process.stdout)
    expected_arguments = ["{{}}", "{amp}", "--on={on!s}", "--optim={{'lr': {optim.lr!r}}}"]
    assert split_command(manifest["trial"].pop("command")) == ["python", "train.py", *expected_arguments]
    assert manifest == {
        "engine": "auto",
        "trial": {"metrics_from": "wandb", "args": {"on": "1e-5"}},
        "objective": {"metric": "val/acc", "goal": "maximize", "target": 0.99},
        "search_space": {
            "optim.lr": {"min": 1e-5, "max": 0.1, "log": True},
            "amp": {"values": [True], "flag": {True: "--amp"}},
        },
        "training": {"max_trials": 12},
        "early_stopping": {"min_steps": 3, "reduction_factor": 3},
    }
    load_manifest_file(project.write_file("hpo.yaml", process.stdout))


def test_invalid_sweep_error_names_line(project):
    project.write_file("sweep.yaml", "method: grid\nparameters:\n  lr: {distribution: uniform, min: 0}\n")
    assert "sweep.yaml:3: parameters.lr: needs `max`" in project.run_cli("import", "sweep.yaml", exit_code=2).stderr


def test_real_sweeps_import_without_warnings(project, find_reference_data):
    sweep_paths = sorted(find_reference_data("sweeps").glob("*.yaml"))
    assert sweep_paths
    for path in sweep_paths:
        manifest_text = project.run_cli("import", path).stdout
        assert not load_manifest_file(project.write_file("hpo.yaml", manifest_text)).warnings


def convert_sweep(project, **sections):
    sweep = {"program": "train.py", "parameters": {"lr": {"values": [1, 2]}}} | sections
    return yaml.safe_load(import_sweep(project.write_file("sweep.yaml", yaml.safe_dump(sweep)))[0])


def test_metrics_become_objectives(project):
    metrics = [{"name": "accuracy", "goal": "maximize"}, {"name": "size"}]
    expected = [{"metric": "accuracy", "goal": "maximize"}, {"metric": "size", "goal": "minimize"}]
    assert convert_sweep(project, metrics=metrics)["objective"] == expected


@pytest.mark.parametrize(
    ("hyperband", "expected"),
    [({"max_iter": 20, "s": 4}, 2), ({"max_iter": 27, "s": 1, "min_iter": 2}, 9), ({"min_iter": 5}, 5)],
)
def test_first_rung_is_first_hyperband_band(project, hyperband, expected):
    assert convert_sweep(project, early_terminate=hyperband)["early_stopping"]["min_steps"] == expected


def test_arguments_are_spelled_as_by_agent(project):
    nested = {"parameters": {"name": {"value": "sgd"}, "betas": {"value": [0.9, None]}}}
    manifest = convert_sweep(project, parameters={"clip": {"values": [None, 1]}, "optim": nested})
    templates = split_command(manifest["trial"]["command"])
    arguments = expand_arguments(templates, {"clip": None, **manifest["trial"]["args"]}, {}, {})
    assert arguments[2:] == ["--clip=None", "--optim={'betas': [0.9, None], 'name': 'sgd'}"]


def test_secret_is_masked_unless_output_is_a_private_file(project):
    project.write_file("sweep.yaml", SWEEP_YAML + "  api_key: {value: Zq81xv0Lp3}\n")
    piped = project.run_cli("import", "sweep.yaml", use_subprocess=True)
    assert "Zq81xv0Lp3" not in piped.stdout
    assert "> hpo.yaml" in piped.stderr
    with (project.path / "hpo.yaml").open("w") as file:
        project.start_cli("import", "sweep.yaml", stdout=file).wait(60)
    assert "Zq81xv0Lp3" in (project.path / "hpo.yaml").read_text()
    assert (project.path / "hpo.yaml").stat().st_mode & 0o777 == 0o600
