"""`hpo init` on a Hydra script whose `model` group has other keys in each choice."""

import pytest

from hpo_cli.manifest.loading import load_manifest_file

SOURCE = """
import hydra

@hydra.main(config_path="conf", config_name="config")
def main(config):
    print("val_accuracy:", config.model.base + config.model.get("max_depth", 0) / 1000)

main()
"""
CONFIG_BY_CHOICE = {
    "tree": "{base: 0.5, max_depth: 4}",
    "deep": "{base: 0.6, max_depth: 50}",
    "linear": "{base: 0.9}",
    "broken": "{max_depth: 4}",
}


@pytest.mark.slow
def test_keys_are_searched_under_the_choices_that_they_suit(project):
    project.write_file("train.py", SOURCE)
    project.write_file("conf/config.yaml", "defaults: [{model: tree}]\nhydra: {run: {dir: logs}}")
    for choice, config in CONFIG_BY_CHOICE.items():
        project.write_file(f"conf/model/{choice}.yaml", config)
    output = project.run_cli("init", "--patience", "900", "--", "python", "train.py").stdout
    manifest = load_manifest_file(project.path / "hpo.yaml").manifest
    space = manifest.search_space
    assert "hydra.run.dir={trial_dir}" in manifest.trial.command
    assert space["model"].values == ["deep", "linear", "tree"]
    assert space["model.max_depth"].when == {"model": ["tree"]}
    assert "model is narrowed: with broken" in output
