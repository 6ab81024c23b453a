"""A run to export that has a secret, markup, outdated trials, a failure, and a curve that turns NaN."""

from helpers.project import UNIT_RANGE, replace_text

SECRET = "s3cr3t-Zq81xW0p"
MARKUP = "<b>*bold*</b>"
_SOURCE = f"""
import os

def objective(params):
    assert params["x"] < 0.9, "{MARKUP} " + os.environ["API_TOKEN"]
    for step, offset in enumerate([3, 1, 2]):
        yield {{"loss": offset + params["x"], "acc@1": float("nan") if step == 2 else 0.5, "acc#1": 0.25}}
"""


def run_edited_search(project):
    """Run 13 trials in `project`, of which the first fails. Then edit the code, and return the continued result."""
    project.run_experiment(
        _SOURCE,
        trial={"function": "train.py:objective", "env": {"API_TOKEN": SECRET}, "retries": 0},
        objective={"metric": "loss", "goal": "minimize", "aggregate": "best"},
        search_space={
            "x": UNIT_RANGE | {"default": 0.95},
            "url": {
                "values": [f"https://me:{SECRET}@localhost/data"],
                "default": f"https://me:{SECRET}@localhost/data",
            },
            "../kind[0]": {"values": [MARKUP, None], "default": MARKUP},
        },
        training={"max_trials": 13},
    )
    project.write_file("train.py", replace_text(_SOURCE, "offset +", "offset + 0.001 +"))
    project.run_cli("run", "run")
    result = project.load_result()
    assert {trial.outdated for trial in result.trials} == {True, False}
    return result
