"""The guesses of `hpo init --pbt` about how a script saves and resumes."""

import pytest

from hpo_cli.scaffolding.draft import format_assignment
from hpo_cli.scaffolding.options import ScriptOption
from hpo_cli.scaffolding.resume_options import choose_saving_values, find_fixed_paths, iter_resume_methods

pytestmark = pytest.mark.quick

RESUME = ScriptOption("--resume", "")


@pytest.mark.parametrize(
    ("option", "file_sizes", "expected_argument"),
    [
        (RESUME, {"model_best.pth.tar": 9, "checkpoint.pth.tar": 9}, "--resume={load_dir}/checkpoint.pth.tar"),
        (RESUME, {"0101-1200/checkpoint-1.pt": 9, "0101-1200/last.pt": 9}, "--resume={load_dir}/*/last.pt"),
        (RESUME, {"epoch=1-step=20.ckpt": 9}, "--resume={load_dir}/epoch=*-step=*.ckpt"),
        (RESUME, {"checkpoint-5/optimizer.pt": 9, "checkpoint-5/config.json": 1}, "--resume={load_dir}/checkpoint-*"),
        (ScriptOption("--resume", False, true_flag="--resume"), {"ckpt.pt": 9}, "--resume"),
        (ScriptOption("--init_from", "scratch"), {"ckpt.pt": 9}, "--init_from=resume"),
    ],
)
def test_first_resume_method(option, file_sizes, expected_argument):
    options = [ScriptOption("--pretrained", ""), ScriptOption("--start-epoch", 0), option]
    method = next(iter_resume_methods(options, file_sizes))
    assert format_assignment(method.option, method.text) == [expected_argument]


def test_fixed_paths_exclude_inputs_data_and_logs():
    written_paths = ["/p/checkpoint/3.pt", "/p/models/last.pt", "/p/data/cache.pt", "/p/train.log", "/elsewhere/a.pt"]
    assert find_fixed_paths(written_paths, ["/p/models/net.py"], "/p") == ["checkpoint", "models/last.pt"]


def test_trainer_saves_at_each_of_its_evaluations():
    defaults = {"eval_strategy": "steps", "eval_steps": 40, "save_strategy": "no", "save_steps": 500}
    values = choose_saving_values([ScriptOption(f"--{name}", value) for name, value in defaults.items()])
    assert {option.name: text for option, text in values.items() if "save" in option.name} == {
        "--save_strategy": "steps",
        "--save_steps": "40",
    }
