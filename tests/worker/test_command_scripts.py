"""Unmodified scripts that parse arguments and print metrics as well-known projects do."""

import json
from pathlib import Path

import pytest

from helpers.commands import assert_values_equal_param, tune_command
from helpers.inspection import get_values
from helpers.project import PBT_MANIFEST, UNIT_RANGE

# The scripts print four decimals.
TOLERANCE = 1e-4


@pytest.mark.slow
def test_pytorch_mnist_style_script(project):
    source = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--learning-rate", type=float)
        parser.add_argument("--no-shuffle", action="store_true")
        args = parser.parse_args()
        for batch in range(5):
            print(f"Train Epoch: 1 [{batch}/5 (0%)]\\tLoss: 0.2")
        print(f"\\nTest set: Average loss: {args.learning_rate + args.no_shuffle:.4f}, Accuracy: 9897/10000 (99%)\\n")
    """
    space = {"learning-rate": UNIT_RANGE, "shuffle": {"values": [True, False], "flag": {"false": "--no-shuffle"}}}
    trial_section = {"patterns": {"correct": r"Accuracy: (\d+)/"}}
    result = tune_command(project, source, "python train.py {args}", trial=trial_section, search_space=space)
    for trial in result.trials:
        expected_loss = trial.params["learning-rate"] + (0 if trial.params["shuffle"] else 1)
        assert trial.metrics == {"loss": pytest.approx(expected_loss, abs=TOLERANCE), "correct": 9897}
        assert trial.steps == 1


def test_cleanrl_style_script(project):
    source = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--anneal", action=argparse.BooleanOptionalAction, required=True)
        bonus = 100 if parser.parse_args().anneal else 0
        for episode in range(1, 11):
            print(f"global_step={episode * 47}, episodic_return=[{episode + bonus}.]")
    """
    space = {"anneal": {"values": [True, False], "flag": {"true": "--anneal", "false": "--no-anneal"}}}
    objective = {"goal": "maximize", "window": 4, "step_metric": "global_step"}
    result = tune_command(
        project, source, "python train.py {args}", "episodic_return", search_space=space, objective=objective
    )
    assert sorted(get_values(result)) == [8.5, 108.5]
    assert [trial.steps for trial in result.trials] == [470, 470]


NANOGPT_SOURCE = """
import ast, json, os, sys
config = {"x": 0.5, "dropout": 0.1, "compile": True, "max_iters": 500, "resume": "", "out_dir": ""}
for argument in sys.argv[1:]:
    key, text = argument.removeprefix("--").split("=")
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, ValueError):
        value = text
    assert type(value) is type(config[key]), argument
    config[key] = value
start_step = json.load(open(config["resume"] + "/step")) if config["resume"] else 0
for step in range(start_step + 250, config["max_iters"] + 1, 250):
    print(f"step {step}: train loss 1.96, val loss {config['x']:.4f}")
if config["out_dir"]:
    assert start_step == int(os.environ["HPO_START_STEP"])
    assert step == int(os.environ["HPO_END_STEP"])
    json.dump(step, open(config["out_dir"] + "/step", "w"))
"""
NANOGPT_TRIAL = {"patterns": {"loss": r"val loss (\S+)"}, "args": {"compile": False}}


def test_nanogpt_style_script(project):
    space = {"x": UNIT_RANGE, "dropout": {"values": [0, 0.5], "default": 0}}
    result = tune_command(project, NANOGPT_SOURCE, "python train.py {args}", trial=NANOGPT_TRIAL, search_space=space)
    assert_values_equal_param(result, "x", TOLERANCE)


@pytest.mark.slow
def test_nanogpt_style_script_under_pbt(project):
    command = "python train.py {args} --max_iters={end_step} --resume={load_dir} --out_dir={save_dir}"
    sections = {"search_space": {"x": UNIT_RANGE}, "training": {"pop_size": 2, "max_steps": 1250, "evo_steps": 500}}
    result = tune_command(project, NANOGPT_SOURCE, command, base=PBT_MANIFEST, trial=NANOGPT_TRIAL, **sections)
    assert_values_equal_param(result, "x", TOLERANCE)
    assert Path(result.best.checkpoint, "step").read_text() == "1250"
    assert [trial.steps for trial in result.trials[::2]] == [500, 500, 250]


@pytest.mark.slow
def test_hydra_receives_typed_overrides(project):
    project.write_file("config.yaml", "model: {lr: 0.0, tag: a, sizes: []}\nckpt: last\nalias: b\n")
    source = """
        import json, logging, os, hydra, omegaconf

        @hydra.main(config_path=".", config_name="config")
        def main(config):
            resolved = omegaconf.OmegaConf.to_container(config, resolve=True)
            json.dump(resolved, open(os.environ["HPO_TRIAL_DIR"] + "/resolved", "w"))
            logging.getLogger().info("\\x1b[32mval/acc=7 val/acc_best=%s\\x1b[0m", config.model.lr)
        main()
    """
    sections = {
        "engine": "tpe",
        "trial": {"args": {"ckpt": None, "model.sizes": [1, "x y"]}},
        "search_space": {"model.lr": {"min": 1e-6, "max": 1e-5}, "model.tag": {"values": ["a,b=it's", "1e-5", "null"]}},
    }
    command = "python train.py {overrides} alias=${model.lr} hydra.run.dir={trial_dir}"
    for trial in tune_command(project, source, command, "val/acc_best", **sections).trials:
        assert json.loads(Path(trial.dir, "resolved").read_text()) == {
            "model": {"lr": trial.value, "tag": trial.params["model.tag"], "sizes": [1, "x y"]},
            "ckpt": None,
            "alias": trial.params["model.lr"],
        }


# A barrier for two trials, which guarantees that they overlap.
BARRIER_SOURCE = """
import os, time
def wait_at_barrier():
    barrier_directory = f"{os.environ['HPO_TRIAL_DIR']}/../../barrier"
    os.makedirs(f"{barrier_directory}/{os.getpid()}")
    while len(os.listdir(barrier_directory)) < 2: time.sleep(0.01)
"""
CONCURRENT_SECTIONS = {"training": {"max_trials": 2}, "resources": {"workers": 2}, "trial": {"timeout": 90}}


@pytest.mark.parametrize("hydra_section", ["", "hydra: {run: {dir: 'outputs/${now:%Y}/${hydra.job.name}/'}}"])
@pytest.mark.slow
def test_concurrent_hydra_trials_get_distinct_directories(project, hydra_section):
    project.write_file("config.yaml", f"x: 0.0\n{hydra_section}")
    source = """
import hydra, os
@hydra.main(config_path=".", config_name="config")
def main(config):
    os.chdir(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir)
    print(config.x, file=open("model", "w"), flush=True)
    wait_at_barrier()
    print("loss =", open("model").read())
main()
"""
    result = tune_command(project, BARRIER_SOURCE + source, "python train.py {overrides}", **CONCURRENT_SECTIONS)
    assert_values_equal_param(result, "x", TOLERANCE)
    assert {path.parent.name[-6:] for path in project.path.glob("outputs/*/*/model")} == {"-run-0", "-run-1"}


@pytest.mark.slow
def test_concurrent_torchrun_trials_get_distinct_ports(project):
    source = """
wait_at_barrier()
port = os.environ["MASTER_PORT"]
print("loss =", port)
assert port == os.environ["PET_MASTER_PORT"]
"""
    command = "torchrun --nproc-per-node=1 train.py {args}"
    result = tune_command(project, BARRIER_SOURCE + source, command, **CONCURRENT_SECTIONS)
    assert [trial.error for trial in result.trials] == [None, None]
    assert len(set(get_values(result))) == 2


def test_transformers_style_script_with_tqdm(project):
    source = """
        import sys, tqdm
        x = float(sys.argv[1].removeprefix("--x="))
        progress_bar = tqdm.trange(20, mininterval=0)
        for step in progress_bar:
            progress_bar.set_postfix(loss=9)
            for _ in tqdm.trange(2, leave=False, mininterval=0): pass
            if step == 10:
                progress_bar.write(str({"eval_loss": "5.5", "epoch": "1"}))
        print(f"***** eval metrics *****\\n  eval_loss   =   {x:.4f}\\n  eval_runtime = 0:00:01.2")
    """
    result = tune_command(project, source, "python train.py {args}", "eval_loss")
    assert_values_equal_param(result, "x", TOLERANCE)
    assert result.trials[0].steps == 2


def test_keras_style_script_on_stderr(project):
    source = r"""
        import json, os, sys
        x = json.load(open(os.environ["HPO_PARAMS_FILE"]))["x"]
        for epoch in range(2):
            for batch in range(3):
                sys.stderr.write("\b" * 40 + f"\r\x1b[1m{batch}/3\x1b[0m \x1b[32m━━\x1b[0m 0s - loss: 9 - val_loss: 9")
            sys.stderr.write("\b" * 40 + f"\r3/3 ━━━ 1s 2ms/step - loss: 0.3 - val_loss: {x:.4e}\n")
    """
    result = tune_command(project, source, "python train.py", "val_loss")
    assert_values_equal_param(result, "x", TOLERANCE)
    assert result.trials[0].steps == 2
    assert "HPO_PARAMS_FILE" in project.run_cli("validate", "hpo.yaml").stdout
