"""`hpo init -- COMMAND`: what it proves before it writes a manifest, and what it asks for otherwise."""

import os
import pty

import pytest

from hpo_cli.manifest.loading import load_manifest_file

PARSER_SOURCE = """
import argparse, math, os, random, sys, time
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
{options}
args = parser.parse_args()
loss = math.log10(args.lr / 0.003) ** 2
"""


def write_script(project, body, *options):
    """Write train.py, which has `--lr` and `options` (arguments of `add_argument`), and then runs `body`."""
    declarations = "\n".join(f"parser.add_argument({option})" for option in options)
    project.write_file("train.py", PARSER_SOURCE.format(options=declarations) + body)


def run_init(project, *arguments, init_options=(), **options):
    """Run `hpo init`, by default with a patience under which every probe completes, also on a loaded machine."""
    return project.run_cli(
        "init", "--patience", "900", *init_options, "--", "python", "train.py", *arguments, **options
    )


def load_manifest(project):
    return load_manifest_file(project.path / "hpo.yaml").manifest


@pytest.mark.extended
def test_baseline_repeats_typed_command(project):
    body = "random.seed(args.seed); print('val_loss:', loss + args.batch_size + random.random())"
    write_script(project, body, "'-b', '--batch-size', type=int, default=128", "'--seed', type=int, default=0")
    run_init(project, "-b", "16", "--lr", "0.003")
    project.run_cli("run", "hpo.yaml", "--run-dir", "run", "--set", "training.max_trials=2", "--workers", "1")
    baseline, other_trial = project.load_result().trials
    assert baseline.params == {"lr": 0.003, "batch-size": 16}
    assert baseline.value == 16.844421851525048  # `random.Random(0).random()` is 0.8444...
    assert other_trial.seed != 0


def test_random_state_is_not_varied(project):
    write_script(project, "print('val_loss:', loss)", "'--random-state', type=int, default=42")
    run_init(project)
    assert "{seed}" not in load_manifest(project).trial.command


@pytest.mark.extended
def test_failing_and_ineffective_values_are_dropped(project):
    body = """
if args.optimizer == "xla": sys.exit("no XLA device")
if args.lr > 0.1: sys.exit("overflow")
if args.batch_size > 8: sys.exit("out of memory")
print("val_loss:", loss + len(args.optimizer) + args.batch_size)
"""
    options = ("'--optimizer', choices=['sgd', 'xla', 'adam'], default='sgd'", "'--momentum', type=float, default=0.9")
    write_script(project, body, *options, "'--batch-size', type=int, default=8")
    output = run_init(project).stdout
    space = load_manifest(project).search_space
    assert list(space) == ["lr", "batch-size", "optimizer"]
    assert space["batch-size"].values == [4, 8]
    assert space["optimizer"].values == ["sgd", "adam"]
    assert 0.01 < space["lr"].max <= 0.1
    assert "no XLA device" in output
    assert "momentum is not searched: changing it changes nothing" in output


def test_config_key_replaces_option_that_it_overrides(project):
    project.write_file("settings.json", {"lr": 0.02})
    write_script(project, "import json; print('val_loss:', json.load(open('settings.json'))['lr'])")
    run_init(project)
    manifest = load_manifest(project)
    assert manifest.trial.config == "settings.json"
    assert manifest.search_space["lr"].default == 0.02


def test_positional_arguments_are_replaced_in_place(project):
    source = "import sys\nlr, dropout = float(sys.argv[1]), float(sys.argv[2])\nprint('val_loss:', lr - dropout)"
    project.write_file("train.py", source)
    run_init(project, "0.1", "0.1")
    assert load_manifest(project).trial.command == "python train.py {lr} {dropout}"


def test_inherited_key_is_passed_like_given_override(project):
    project.write_file("base.json", {"LR": 0.5, "DROPOUT": 0.1, "EPOCHS": 9})
    project.write_file("child.json", {"LR": 0.1})
    source = """
        import json, sys
        config = json.load(open("base.json")) | json.load(open(sys.argv[1]))
        config |= dict(zip(sys.argv[2::2], map(float, sys.argv[3::2])))
        print("val_loss:", config["LR"] + config["DROPOUT"])
    """
    project.write_file("train.py", source)
    run_init(project, "child.json", "EPOCHS", "2")
    assert load_manifest(project).trial.command == "python train.py child.json LR {LR} DROPOUT {DROPOUT} EPOCHS 2"


def test_script_that_needs_new_directory_gets_one(project):
    write_script(project, "os.mkdir(args.out); print('val_loss:', loss)", "'--out', default='out'")
    run_init(project)
    assert "--out={trial_dir}/output" in load_manifest(project).trial.command


@pytest.mark.extended
def test_metric_file_follows_redirected_output(project):
    body = """
os.makedirs(args.log_dir, exist_ok=True)
open(args.log_dir + "/metrics.csv", "w").write(f"epoch,val_loss\\n1,{loss}\\n")
"""
    write_script(project, body, "'--log-dir', default='logs'")
    run_init(project)
    assert load_manifest(project).trial.metrics_from == "{trial_dir}/metrics.csv"


@pytest.mark.slow
def test_long_script_is_ended_and_gets_extrapolated_budget(project):
    body = "for epoch in range(1, 4): print(f'epoch {epoch} val_loss={loss + 1 / epoch}')\ntime.sleep(600)"
    write_script(project, body, "'--epochs', type=int, default=3_000_000", "'--dropout', type=float, default=0.1")
    output = run_init(project, init_options=["--patience", "15"]).stdout
    assert load_manifest(project).training.max_trials == 5
    assert "5 trials on" in output
    assert "dropout is not searched: changing it changes nothing" in output


@pytest.mark.extended
def test_training_metric_needs_an_answer(project):
    write_script(project, "print(f'epoch 1 loss={loss} fit={-loss}')")
    error = run_init(project, exit_code=1).stderr
    assert "--metric loss --goal minimize\n      `epoch 1 loss=0.27" in error
    assert not (project.path / "hpo.yaml").exists()

    assert "--goal maximize" in run_init(project, init_options=["--metric", "fit"], exit_code=1).stderr
    run_init(project, init_options=["--metric", "fit", "--goal", "maximize"])
    assert load_manifest(project).first_objective.goal == "maximize"


@pytest.mark.extended
def test_terminal_is_asked_for_objective(project):
    write_script(project, "print(f'loss={loss} accuracy={1 - loss}')")
    controller, terminal = pty.openpty()
    os.write(controller, b"9\n2\n")
    process = run_init(project, stdin=terminal)
    os.close(controller)
    os.close(terminal)
    assert "Type a number from 1 to 2" in process.stderr
    assert load_manifest(project).first_objective.metric == "accuracy"


def test_positional_learning_rate_in_imported_module_is_searched(project):
    project.write_file("agent.py", "adam = float\ndef fit():\n    optimizer = adam(0.1)\n    return optimizer")
    project.write_file("train.py", "import agent\nprint('val_loss:', agent.fit())")
    run_init(project)
    assert list(load_manifest(project).search_space) == ["agent.fit.optimizer.lr"]


def test_unusual_parameter_is_searched_on_request(project):
    project.write_file("train.py", "BANDWIDTH = 0.5\nSEED = 1\nTEST_RATIO = 0.2\nprint('val_loss:', BANDWIDTH)")
    assert run_init(project, exit_code=1).stderr.endswith("  --search BANDWIDTH (now 0.5)\n")
    run_init(project, init_options=["--search", "BANDWIDTH"])
    assert list(load_manifest(project).search_space) == ["BANDWIDTH"]


def test_terminal_is_asked_for_parameter(project):
    project.write_file("train.py", "ROW_COUNT = 5\nBANDWIDTH = 0.5\nprint('val_loss:', BANDWIDTH)")
    controller, terminal = pty.openpty()
    os.write(controller, b"2\n")
    run_init(project, stdin=terminal)
    os.close(controller)
    os.close(terminal)
    assert list(load_manifest(project).search_space) == ["BANDWIDTH"]


@pytest.mark.slow
def test_estimator_parameters_get_library_choices(project):
    source = """
        import argparse
        from sklearn import datasets, tree
        parser = argparse.ArgumentParser()
        parser.add_argument("--tree-criterion", default="gini")
        model = tree.DecisionTreeClassifier(criterion=parser.parse_args().tree_criterion, random_state=0)
        features, labels = datasets.load_digits(return_X_y=True)
        print("val_accuracy:", model.fit(features[:300], labels[:300]).score(features[300:], labels[300:]))
    """
    project.write_file("train.py", source)
    run_init(project)
    assert load_manifest(project).search_space["tree-criterion"].values == ["entropy", "gini", "log_loss"]


@pytest.mark.frameworks
def test_positional_output_of_fire_is_redirected(project):
    source = """
        import fire
        def fit(out_dir, lr=0.1):
            open(out_dir, "w").close()
            print("val_loss:", lr)
        fire.Fire(fit)
    """
    project.write_file("train.py", source)
    run_init(project, "model.pt")
    assert load_manifest(project).trial.command == "python train.py {trial_dir}/model.pt {args}"


@pytest.mark.frameworks
def test_metrics_that_only_mlflow_receives_are_read(project):
    body = """
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_TRACKING_URI="file:mlruns")
import mlflow
mlflow.log_metric("val_loss", loss)
mlflow.log_metrics({"train_loss": loss / 2})
"""
    write_script(project, body)
    assert "It also reports: train_loss" in run_init(project).stdout
    assert load_manifest(project).trial.metrics_from == "{trial_dir}/mlflow-metrics.jsonl"


@pytest.mark.slow
def test_tensorboard_metric_is_read_before_writer_closes(project):
    body = """
from tensorboard.summary import Writer
writer = Writer("events")
for step in range(3): writer.add_scalar("val_loss", loss + 1 / (step + 1), step)
time.sleep(600)
"""
    write_script(project, body)
    run_init(project, init_options=["--patience", "30"])
    assert load_manifest(project).first_objective.metric == "val_loss"


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("raise SystemExit('--data is required')", "--data is required"),
        ("LR = 0.1\nprint('done')", "reported no metric"),
        ("print('val_loss: 1')", "No parameter can be searched"),
        ("LR = 0.1\nprint('val_loss: 1')", "LR is not searched"),
        ("LR = 0.1\nprint('train_loss:', LR, 'val_loss: 1')", "No parameter changes val_loss"),
    ],
)
def test_unproven_manifest_is_not_written(project, source, expected_message):
    project.write_file("train.py", source)
    assert expected_message in run_init(project, exit_code=1).stderr
    assert not (project.path / "hpo.yaml").exists()
