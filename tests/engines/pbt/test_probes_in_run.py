"""During a real PBT run, probes detect a mutation that loading a checkpoint reverts."""

import pytest

from helpers.project import PBT_MANIFEST, TRAINER_SOURCE, replace_text

# The learning rate is saved in the checkpoint, and the loaded one overrides the mutated one.
REVERTING_SOURCE = replace_text(
    TRAINER_SOURCE, 'self.state["w"] -= params["lr"]', 'self.state["w"] -= self.state.setdefault("lr", params["lr"])'
)
NON_LOADING_SOURCE = replace_text(
    TRAINER_SOURCE, 'self.state = json.loads((directory / "state.json").read_text())', "pass"
)
MUTATING_SELECTION = {"strategy": "tournament", "elitism": False}  # Every lineage is mutated.
LAZY_LOAD_LINES = """\
    directory = None

    def load(self, directory):
        self.directory = directory

    def read(self, directory):"""


def add_unseeded_noise(source):
    """Make the noise in `source` depend on the trial's directory instead of its seed."""
    return replace_text(source, "random.gauss(", 'random.Random(os.environ["HPO_TRIAL_DIR"][-9:]).gauss(')


@pytest.mark.parametrize("strategy", ["tournament", {"strategy": "truncation", "asynchronous": True}])
@pytest.mark.extended
def test_reverted_mutation_aborts_until_fixed(project, strategy):
    result = project.run_experiment(REVERTING_SOURCE, PBT_MANIFEST, exit_code=1, selection_strategy=strategy)
    assert "a mutation of lr has no effect after load" in project.last_process.stderr
    assert result.steps <= 2 * 4 * 4  # Two intervals of four steps for each of four members.
    assert project.run_experiment(TRAINER_SOURCE, PBT_MANIFEST, selection_strategy=strategy).status == "finished"
    assert "Not verified" not in project.last_process.stdout


def test_unseeded_noise_leaves_schedule_unverified(project):
    source = add_unseeded_noise(TRAINER_SOURCE)
    assert project.run_experiment(source, PBT_MANIFEST, selection_strategy=MUTATING_SELECTION).status == "finished"
    assert "Not verified: that the trainer used the changes of lr" in project.last_process.stdout


def test_reported_stale_value_aborts_despite_noise(project):
    source = replace_text(add_unseeded_noise(REVERTING_SOURCE), '"intervals"', '"rate": self.state["lr"], "intervals"')
    assert len(project.run_experiment(source, PBT_MANIFEST, exit_code=1).trials) == 8
    assert "a mutation of lr has no effect" in project.last_process.stderr


def test_unread_checkpoint_aborts_in_the_first_resumed_interval(project):
    result = project.run_experiment(add_unseeded_noise(NON_LOADING_SOURCE), PBT_MANIFEST, exit_code=1)
    assert "the trainer never read its checkpoint" in project.last_process.stderr
    assert result.steps <= 4 * 4


@pytest.mark.parametrize("reads_checkpoint", [True, False])
def test_inline_backend_warns_of_unread_checkpoint(project, reads_checkpoint):
    source = add_unseeded_noise(TRAINER_SOURCE if reads_checkpoint else NON_LOADING_SOURCE)
    project.run_experiment(source, PBT_MANIFEST, resources={"backend": "inline"})
    assert ("did not read its checkpoint" in project.last_process.stderr) != reads_checkpoint


def test_lazy_load_does_not_abort(project):
    source = replace_text(TRAINER_SOURCE, "    def load(self, directory):", LAZY_LOAD_LINES)
    source = replace_text(
        source, "        time.sleep(", "        self.directory and self.read(self.directory)\n        time.sleep("
    )
    assert project.run_experiment(source, PBT_MANIFEST).status == "finished"
