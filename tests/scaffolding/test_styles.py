"""`hpo init` on a script in each style of configuration, on the real library. The scripts are in `styles/`."""

import math
import shlex
import shutil
from pathlib import Path

import pytest

from hpo_cli.manifest.loading import load_manifest_file

BASELINE_VALUE = math.log10(0.01 / 0.003) ** 2 + 0.001 + 1 / 4


def needs_frameworks(*values):
    return pytest.param(*values, marks=pytest.mark.frameworks)


def is_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("command", "expected_names"),
    [
        ("python with_argparse.py -o out fit -l 0.01", ["lr", "wd"]),
        is_slow("python with_click.py fit", ["lr", "weight-decay"]),
        ("python with_hydra.py", ["optimizer.lr", "optimizer.weight_decay", "optimizer"]),
        ("python with_config.py --config config.toml", ["optimizer.lr", "optimizer.weight_decay"]),
        is_slow("python with_fixed_config.py", ["optimizer.lr", "optimizer.weight_decay"]),
        is_slow("python with_constants.py", ["LEARNING_RATE", "Config.weight_decay"]),
        ("notebook.ipynb", ["params.lr", "params.weight_decay"]),
        ("sh closed.sh", ["lr", "wd"]),
        is_slow("python with_typer.py", ["lr", "weight-decay"]),
        is_slow("python with_tyro.py", ["optimizer.lr", "optimizer.weight-decay"]),
        is_slow("python with_absl.py", ["learning_rate", "weight_decay"]),
        is_slow("python with_omegaconf.py", ["optimizer.lr", "optimizer.weight_decay"]),
        is_slow("python with_config.py", ["optimizer.lr", "optimizer.weight_decay"]),
        is_slow("python with_config.py --config=config.json", ["optimizer.lr", "optimizer.weight_decay"]),
        is_slow("python with_argv_globals.py --lr=0.01", ["lr", "weight_decay"]),
        is_slow("python -m with_constants", ["LEARNING_RATE", "Config.weight_decay"]),
        is_slow("sh forwarding.sh", ["lr", "weight-decay"]),
        is_slow("sh variables.sh", ["LR", "WD"]),
        needs_frameworks("python with_fire.py fit", ["lr", "weight_decay"]),
        needs_frameworks("python with_jsonargparse.py", ["lr", "weight_decay"]),
        needs_frameworks("python with_yacs.py", ["SOLVER.BASE_LR", "SOLVER.WEIGHT_DECAY"]),
        needs_frameworks("python with_lightning_cli.py fit", ["model.lr", "model.weight_decay"]),
        needs_frameworks(
            "python with_hf_parser.py --learning_rate 0.01 --weight_decay 0.001 --output_dir out",
            ["learning_rate", "weight_decay"],
        ),
        needs_frameworks(
            "torchrun --nnodes=1 --master-addr=127.0.0.1 with_constants.py", ["LEARNING_RATE", "Config.weight_decay"]
        ),
        needs_frameworks("accelerate launch --cpu with_argparse.py fit --lr 0.01", ["lr", "wd"]),
        needs_frameworks("uv run --offline --no-project python with_argparse.py fit --lr 0.01", ["lr", "wd"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.extended
def test_manifest_tunes_script(project, command, expected_names):
    shutil.copytree(Path(__file__).with_name("styles"), project.path, dirs_exist_ok=True)
    existing_model = project.write_file("out/model.pt", "user content")
    # A long patience makes every probe run to completion, also on a loaded machine.
    project.run_cli("init", "--patience", "900", "--", *shlex.split(command), timeout=900)
    assert list(load_manifest_file(project.path / "hpo.yaml").manifest.search_space) == expected_names

    enqueued = f"first_trials=[{{{expected_names[0]}: 0.003, {expected_names[1]}: 0.001}}]"
    options = ["--set", "training.max_trials=2", "--set", enqueued, "--set", "early_stopping=null", "--workers", "1"]
    project.run_cli("run", "hpo.yaml", "--run-dir", "run", *options)
    result = project.load_result()
    assert result.baseline.value == pytest.approx(BASELINE_VALUE, abs=1e-6)
    assert result.best.value == pytest.approx(0.251, abs=0.0011)
    assert [path.read_text() for path in project.path.glob("run/trials/1/**/model.pt")] == ["0.003"]
    assert not list(project.path.glob("run/trials/*/files"))
    assert existing_model.read_text() == "user content"
