"""The manifests in manifests/ and examples/ validate, run and reach their documented results."""

import json
import re
import runpy
import statistics

import jsonschema
import pytest

from helpers.project import REPOSITORY_ROOT
from hpo_cli.manifest.diagnostics import SourceMap
from hpo_cli.manifest.json_schema import render_json_schema
from hpo_cli.manifest.loading import load_manifest_file
from hpo_cli.manifest.yaml_reader import read_yaml
from hpo_cli.testing.simulation import simulate

MANIFEST_PATHS = sorted([*REPOSITORY_ROOT.glob("manifests/*.yaml"), *REPOSITORY_ROOT.glob("examples/*/*.yaml")])
MANIFEST_IDS = [f"{path.parent.name}/{path.stem}" for path in MANIFEST_PATHS]


def build_small_budget_overrides(manifest):
    """Return the `--set` values that make `manifest` finish within seconds."""
    if manifest.is_pbt:
        overrides = ["training.max_steps=2", "training.evo_steps=1"]
        if manifest.trial.kind == "command":
            overrides.append("training.pop_size=2")
    else:
        overrides = ["training.max_trials=2", "confirm=null"]
    overrides.append("resources.cpus_per_trial=1")
    if "epochs" in manifest.trial.args:
        overrides.append("trial.args.epochs=4")
    if manifest.trial.trainer == "mnist":
        overrides += ["training.max_steps=2", "resources.workers=1"]
        overrides += ["trial.args.train_size=128", "trial.args.val_size=32"]
    return overrides


def simulate_example(name, trainer_name, *overrides):
    """Train the PBT example `name` with in-memory checkpoints, and return the incumbent's value."""
    directory = REPOSITORY_ROOT / "examples" / name
    manifest = load_manifest_file(directory / "hpo.yaml", overrides).manifest
    trainer_class = runpy.run_path(str(directory / f"{name}.py"))[trainer_name]
    checkpoints = {}

    def train_interval(trial):
        trainer = trainer_class(trial.params)
        vars(trainer).update(json.loads(checkpoints.get(trial.parent_id, "{}")))
        (value,) = trainer.train(trial.params, trial.max_steps).values()
        checkpoints[trial.id] = json.dumps(vars(trainer))
        return value

    return simulate(manifest, train_interval).history.incumbent.value


def compute_median_value(name, trainer_name, *overrides):
    return statistics.median(simulate_example(name, trainer_name, f"seed={seed}", *overrides) for seed in range(9))


# The slow ones each import torch. `make smoke` runs the MNIST trainer too.
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=pytest.mark.slow) if path.parent.name in ("manifests", "pytorch_script") else path
        for path in MANIFEST_PATHS
    ],
    ids=MANIFEST_IDS,
)
def test_manifest_runs_on_small_budget(project, find_reference_data, monkeypatch, path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.path / "cache"))
    loaded = load_manifest_file(path)
    is_mnist = loaded.manifest.trial.trainer == "mnist"
    overrides = build_small_budget_overrides(loaded.manifest)
    if is_mnist and loaded.manifest.trial.args["data"] == "full":
        overrides.append(f"trial.args.data_dir={find_reference_data('mnist')}")
    process = project.run_cli("run", path, "--run-dir", "run", *(f"--set={override}" for override in overrides))
    result = project.load_result()
    assert {trial.status for trial in result.trials} <= {"completed", "stopped"}
    assert not loaded.warnings
    if is_mnist:
        assert 0 <= result.best.test["test_accuracy"] <= 1
        assert "Not verified" not in process.stdout


@pytest.mark.parametrize("path", MANIFEST_PATHS, ids=MANIFEST_IDS)
def test_manifest_matches_referenced_schema(path):
    schema_path = path.parent / re.match(r"# yaml-language-server: \$schema=(\S+)", path.read_text())[1]
    schema = json.loads(schema_path.read_text())
    assert schema == json.loads(render_json_schema()), "run `make schema`"
    validator = jsonschema.Draft202012Validator(schema)
    data, _ = read_yaml(path.read_bytes(), SourceMap(""))
    validator.validate(data)
    assert not validator.is_valid(data | {"engine": "tpee"})
    assert not validator.is_valid(data | {"trails": 1})


@pytest.mark.slow
def test_smoke_manifest_learns(project):
    process = project.run_cli("run", REPOSITORY_ROOT / "manifests/smoke.yaml", "--run-dir", "run")
    assert "MNIST" in process.stderr
    assert "Schedule" in process.stdout
    assert project.load_result().best.test["test_accuracy"] > 0.75


@pytest.mark.slow
def test_multi_frequency_escapes_greedy_optimum():
    example = ("time_linked", "TimeLinked")
    assert compute_median_value(*example) > 1.185
    assert compute_median_value(*example, "selection_strategy=truncation") < 1.1
    assert compute_median_value(*example, "mutation=perturb") > 1.185
    greedy_value = compute_median_value(*example, "selection_strategy=truncation", "mutation=perturb")
    assert greedy_value == pytest.approx(0.99, abs=0.02)


def test_quadratic_example_reaches_optimum():
    assert compute_median_value("quadratic", "Quadratic") > 1.19
