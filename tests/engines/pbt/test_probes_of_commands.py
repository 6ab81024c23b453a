"""A command without torch: PBT stops on the evidence that there is, and says what it could not verify."""

import pytest

from helpers.project import PBT_MANIFEST

SOURCE = """
import argparse, os, pickle, random

parser = argparse.ArgumentParser()
for name in ("lr", "epochs", "resume", "out", "variant"):
    parser.add_argument("--" + name)
args = parser.parse_args()
variants = args.variant.split(",")
rng = random.Random(None if "unseeded" in variants else 0)
state = {"weight": 1.0, "epoch": 0, "lr": float(args.lr)}
if args.resume and os.path.isfile(args.resume):
    state = pickle.load(open(args.resume, "rb"))
    if "restores_rate" not in variants:
        state["lr"] = float(args.lr)
for epoch in range(0 if "skips_epoch" in variants else state["epoch"], int(args.epochs)):
    state["weight"] -= state["lr"] * (state["weight"] + rng.gauss(0, 0.05))
    print(f"epoch {epoch} loss={state['weight'] ** 2}")
pickle.dump(state | {"epoch": int(args.epochs)}, open(args.out + "/state.pkl", "wb"))
"""


def run_script(project, variant, exit_code, resume_path="state.pkl"):
    """Return the result and the output of a run of the script with `variant`."""
    trial = {
        "command": f"python train.py {{args}} --epochs={{end_step}} --out={{checkpoint_dir}} --variant={variant}",
        "resume_args": f"--resume={{checkpoint_dir}}/{resume_path}",
    }
    sections = {"trial": trial, "training": {"pop_size": 2, "max_steps": 4, "evo_steps": 2}}
    sections["selection_strategy"] = {"strategy": "tournament", "elitism": False}
    result = project.run_experiment(SOURCE, PBT_MANIFEST, exit_code=exit_code, **sections)
    return result, project.last_process.stdout + project.last_process.stderr


@pytest.mark.parametrize("seeding", ["seeded", "unseeded"])
def test_restored_rate_stops_the_run_before_any_mutation(project, seeding):
    result, output = run_script(project, f"restores_rate,{seeding}", exit_code=1)
    assert "a mutation of lr has no effect after load" in output
    assert len(result.trials) == 2


def test_unread_checkpoint_stops_the_run(project):
    _, output = run_script(project, "unseeded", exit_code=1, resume_path="other.pkl")
    assert "never read its checkpoint" in output
    assert "The checkpoint holds state.pkl" in output


def test_restart_from_the_first_epoch_stops_the_run(project):
    assert "started again from its first epoch" in run_script(project, "skips_epoch", exit_code=1)[1]


@pytest.mark.parametrize(("seeding", "is_verified"), [("seeded", True), ("unseeded", False)])
def test_schedule_says_if_it_is_unverified(project, seeding, is_verified):
    _, output = run_script(project, seeding, exit_code=0)
    assert ("Not verified: that the script used the changes of lr" not in output) == is_verified
    project.run_cli("report", "run")
    assert ("Not verified" not in (project.path / "run/report.html").read_text()) == is_verified
