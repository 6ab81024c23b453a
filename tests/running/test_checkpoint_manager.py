"""Which checkpoints are kept, and restoring a deleted one."""

import shutil
from itertools import takewhile
from pathlib import Path

import pytest

from helpers.project import PBT_MANIFEST, TRAINER_SOURCE, get_decisions, replace_text
from hpo_cli.store.run_dir import RunDirectory


@pytest.mark.slow
def test_restored_checkpoint_keeps_recorded_result(project):
    source = """
        import os
        class Trainer:
            def __init__(self, params):
                if "/confirm/" in os.environ["HPO_TRIAL_DIR"]:
                    self.value = abs(params["x"] - 4)
                else:
                    self.value = params["x"] + (0.5 if os.path.exists("drift") else 0)
            def train(self, params, steps): return self.value
            def save(self, directory): (directory / "value").write_text(repr(self.value))
            def load(self, directory): self.value = float((directory / "value").read_text())
            def test(self): return self.value
    """
    original = project.run_experiment(
        source,
        engine="grid",
        trial={"trainer": "train.py:Trainer"},
        search_space={"x": {"values": [1, 2, 3, 4, 5]}},
        training={"max_steps": 1},
    )
    project.write_file("drift", "")
    output = project.run_cli("run", "run", "--set", "confirm.top=4").stdout
    confirmed = project.load_result()
    assert get_decisions(confirmed) == get_decisions(original)
    assert len(confirmed.finalists) == 4
    assert confirmed.best.params == {"x": 4}
    assert confirmed.best.value == 4
    assert confirmed.best.test == {"loss": 4.5}
    assert "checkpoint had to be trained again, and then scored 4.5" in output


@pytest.mark.parametrize("strategy", ["tournament", {"strategy": "truncation", "asynchronous": True}])
@pytest.mark.slow
def test_checkpoint_before_overfitting_is_selected(project, strategy):
    overfitting_loss = '"loss": (len(self.state["lrs"]) - 5) ** 2 + params["lr"] / 9'
    source = replace_text(TRAINER_SOURCE, '"loss": self.state["w"] ** 2', overfitting_loss)
    original_best = project.run_experiment(source, PBT_MANIFEST, selection_strategy=strategy).best
    output = project.run_cli("run", "run", "--set", "training.max_steps=48").stdout
    best = project.load_result().best
    assert best.trial == original_best.trial
    assert best.value == original_best.value
    assert Path(best.checkpoint, "state.json").exists()
    assert "The winner is a checkpoint from step 20" in output


@pytest.mark.slow
def test_previous_winner_keeps_checkpoint(project):
    source = replace_text(TRAINER_SOURCE, '"loss": self.state["w"] ** 2', '"loss": -sum(self.state["lrs"])')
    original_best = project.run_experiment(source, PBT_MANIFEST).best
    project.run_cli("run", "run", "--set", "training.max_steps=40")
    assert project.load_result().best.trial != original_best.trial
    assert Path(original_best.checkpoint, "state.json").exists()


@pytest.mark.slow
def test_restore_that_the_time_limit_interrupts_starts_again(project):
    stall = """        if "/restore/" in os.environ["HPO_TRIAL_DIR"] and not os.path.exists("run/stalled"):
            open("run/stalled", "w").close()
            time.sleep(600)
        for _ in"""
    training = {"pop_size": 2, "max_steps": 4, "evo_steps": 4}
    source = replace_text(TRAINER_SOURCE, "        for _ in", stall)
    project.run_experiment(source, PBT_MANIFEST, training=training, resources={"workers": 1})
    for checkpoint in project.path.glob("run/trials/*/checkpoint"):
        shutil.rmtree(checkpoint)
    journal_path = project.path / "run/journal.jsonl"
    lines = journal_path.read_text().splitlines(keepends=True)
    journal_path.write_text("".join(takewhile(lambda line: '"role":"test"' not in line, lines)))
    time_limit = f"training.max_time={RunDirectory(project.path / 'run').read_run().history.time + 2}"
    project.run_cli("run", "run", "--set", "training.max_steps=8", "--set", time_limit, timeout=60)
    assert project.load_result().best.test is not None
