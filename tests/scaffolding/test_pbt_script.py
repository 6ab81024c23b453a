"""`hpo init --pbt` on scripts that resume, and on ones that cannot."""

import pytest
import yaml

from helpers.project import replace_text
from helpers.torch_script import TORCH_SCRIPT_SOURCE

PLAIN_SOURCE = """
import argparse, os, pickle

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--resume", default="")
parser.add_argument("--output-dir", default=".")
args = parser.parse_args()
state = {"weight": 1.0, "epoch": 0}
if os.path.isfile(args.resume):
    state = pickle.load(open(args.resume, "rb"))
for epoch in range(state["epoch"], args.epochs):
    state["weight"] -= args.lr * state["weight"]
    print(f"epoch {epoch} val_loss={state['weight'] ** 2}")
pickle.dump(state | {"epoch": args.epochs}, open(args.output_dir + "/state.pkl", "wb"))
"""


def initialize(project, source, *options, exit_code=0):
    """Return the process of `hpo init --pbt` for `source`, and the manifest that it wrote, if any."""
    project.write_file("train.py", source)
    process = project.run_cli("init", "--pbt", "--", "python", "train.py", *options, exit_code=exit_code)
    path = project.path / "hpo.yaml"
    return process, yaml.safe_load(path.read_text()) if path.exists() else None


@pytest.mark.frameworks
def test_torch_script_keeps_its_length_from_init_to_replay(project):
    _, manifest = initialize(project, TORCH_SCRIPT_SOURCE, "--decay=cosine", "--variant=numbered")
    assert "epochs" not in manifest["trial"]["command"]
    assert manifest["trial"]["resume_args"] == "--resume={load_dir}/epoch-*.pt"
    assert manifest["training"]["max_steps"] == 6
    assert [name for name, entry in manifest["search_space"].items() if "mutable" in entry] == ["hidden-size"]
    options = ["--set", "training.pop_size=3", "--set", "resources.workers=1"]
    project.run_cli("run", "hpo.yaml", "--run-dir", "run", *options)
    assert "the same as the recorded" in project.run_cli("replay", "run").stdout


@pytest.mark.extended
def test_script_that_saves_at_its_end_is_told_its_length(project):
    _, manifest = initialize(project, PLAIN_SOURCE)
    assert "--epochs={end_step}" in manifest["trial"]["command"]
    assert manifest["trial"]["resume_args"] == "--resume={load_dir}/state.pkl"


@pytest.mark.extended
def test_script_with_a_fixed_path_that_counts_from_zero(project):
    source = replace_text(PLAIN_SOURCE, 'args.output_dir + "/state.pkl"', '"state.pkl"')
    source = replace_text(source, 'parser.add_argument("--output-dir", default=".")', "")
    _, manifest = initialize(project, replace_text(source, 'range(state["epoch"], ', "range("))
    assert manifest["trial"]["checkpoint_paths"] == ["state.pkl"]
    assert "--epochs={steps}" in manifest["trial"]["command"]
    assert not (project.path / "state.pkl").exists()


@pytest.mark.slow
def test_script_that_resumes_through_a_constant(project):
    source = replace_text(PLAIN_SOURCE, 'parser.add_argument("--resume", default="")', 'RESUME = ""')
    source = replace_text(replace_text(source, "os.path.isfile(args.resume)", "RESUME"), "args.resume", "RESUME")
    _, manifest = initialize(project, source)
    assert manifest["trial"]["args"] == {"RESUME": "{load_dir}/state.pkl"}
    project.run_cli("run", "hpo.yaml", "--set", "training.pop_size=2", "--set", "training.max_steps=2")


@pytest.mark.extended
def test_script_that_cannot_resume_is_shown_the_lines_to_add(project):
    process, manifest = initialize(project, replace_text(PLAIN_SOURCE, "os.path.isfile(args.resume)", "0"), exit_code=1)
    assert "never read its checkpoint" in process.stderr
    assert "if args.resume:" in process.stderr
    assert manifest is None


def test_checkpoint_that_torch_refuses_is_explained(project):
    source = replace_text(
        PLAIN_SOURCE, 'state = pickle.load(open(args.resume, "rb"))', 'exit("Weights only load failed")'
    )
    process, _ = initialize(project, source, exit_code=1)
    assert "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1" in process.stderr
    assert "if args.resume:" not in process.stderr


@pytest.mark.extended
def test_script_that_restores_its_rate_is_refused(project):
    source = replace_text(PLAIN_SOURCE, "-= args.lr", '-= state.setdefault("lr", args.lr)')
    process, manifest = initialize(project, source, exit_code=1)
    assert "PBT cannot change lr" in process.stderr
    assert manifest is None


def test_script_without_mutable_parameter_is_refused_before_it_saves(project):
    source = replace_text(PLAIN_SOURCE, '"--lr", type=float, default=0.01', '"--hidden-size", type=int, default=2')
    source = replace_text(source, "args.lr", "args.hidden_size / 100")
    process, _ = initialize(project, source, exit_code=1)
    assert "found only these: hidden-size" in process.stderr
    assert "Checking that it saves" not in process.stderr
