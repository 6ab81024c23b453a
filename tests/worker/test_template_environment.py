"""Passing derived parameters and `trial.env` to a trial."""

from helpers.project import SEARCH_MANIFEST


def test_command_receives_lists_and_environment(project):
    source = """
        import argparse, os
        parser = argparse.ArgumentParser()
        parser.add_argument("--hidden", nargs="+", type=int)
        for name in ("--depth", "--width"): parser.add_argument(name, type=int)
        assert os.environ["OUT"] == os.environ["HPO_TRIAL_DIR"] + "/007"
        assert int(os.environ["COLUMNS"]) > 200
        print("loss:", sum(parser.parse_args().hidden) + int(os.environ["DEPTH"]))
    """
    trial_section = {
        "command": "python train.py {args}",
        "args": {"width": 10},
        "env": {"OUT": "{trial_dir}/007", "DEPTH": "{depth}"},
    }
    space = {"depth": {"values": [1, 3]}, "hidden": {"expr": "[width] * depth", "words": True}}
    result = project.run_experiment(source, trial=trial_section, search_space=space)
    assert sorted(trial.value for trial in result.trials) == [11, 33]


def test_environment_is_set_before_import(project):
    source = "import os\nVALUE_AT_IMPORT = os.environ['N']\ndef objective(params): return int(VALUE_AT_IMPORT)"
    assert project.run_experiment(source, trial=SEARCH_MANIFEST["trial"] | {"env": {"N": 7}}).best.value == 7
