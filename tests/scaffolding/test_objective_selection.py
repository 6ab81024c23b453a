"""Which of a script's printed metrics `hpo init` takes for the objective, and when it asks."""

import pytest

from hpo_cli.core.aggregation import Objective
from hpo_cli.core.errors import HpoError
from hpo_cli.scaffolding.objective_selection import choose_objective, list_candidates
from hpo_cli.scaffolding.phrase_metrics import discover_phrase_metrics
from hpo_cli.worker.job import Job, JobSpec
from hpo_cli.worker.metrics.discovery import discover_metrics, read_log_lines
from hpo_cli.worker.metrics.fix_replay import FixReplayer

pytestmark = pytest.mark.quick

METER_TEMPLATE = """Epoch: [{n}][1/9] Loss {b} ({a}) Acc@1 5{n}.5 (4{n}.5)
Test: [1/2] Loss {a} ({a}) Acc@1 6{n}.5 (6{n}.5)
Test: [2/2] Loss {b} ({a}1) Acc@1 8{n}.5 (7{n}.5)
 * Acc@1 7{n}.25"""


def choose_from_output(directory, template, name=None, epochs=(1, 2, 3)):
    """Return the objective for `epochs` of `template`, whose `{a}` falls and whose `{b}` rises."""
    log_path = directory / "output.log"
    log_path.write_text("".join(template.format(n=n, a=round(0.9 / n, 3), b=n / 4) + "\n" for n in epochs))
    job = Job(0, JobSpec("command", [], "", str(directory), 0, Objective()), {}, 0, str(directory))
    lines = read_log_lines(str(log_path))
    metrics = [*discover_metrics(str(log_path), str(directory)), *discover_phrase_metrics(lines)]
    candidates = list_candidates(metrics, lines, FixReplayer(job, job.spec.objective, lines).verify_fixes, name)
    return choose_objective(candidates, name, None, None)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("epoch {n}: train loss {b}, val loss {a}", ("val loss", "minimize")),
        ("| end of epoch {n} | time: 0.14s | valid loss {a} | valid ppl {b}", ("valid loss", "minimize")),
        ("epoch {n} loss={a} val_accuracy={b} test_loss={a}", ("val_accuracy", "maximize")),
        ("E    LOSS NER  ENTS_F  SCORE\n{n}    {a}  {b}  {b}", ("SCORE", "maximize")),
        ("step {n} policy_loss={a} episodic_return={b}", ("episodic_return", "maximize")),
        ("[{n}]\tvalidation_0-rmse:{b}\tvalidation_1-rmse:{a}", ("validation_1-rmse", "minimize")),
        ("Accuracy of the model on the 10000 test images: {b} %", ("test_accuracy", "maximize")),
        ("Validation loss after epoch {n}: {a}", ("validation_loss", "minimize")),
        ("2027-01-09 12:00:0{n},736 INFO Valid MRR at step {n}0: {b}", ("valid_mrr", "maximize")),
        ("Test set: Accuracy: 9{n}/100", ("test_accuracy", "maximize")),
        ("The validation RMSE is {a}", ("validation_rmse", "minimize")),
        ("Epoch {n} - Validation: loss {a}", ("loss", "minimize")),
        (METER_TEMPLATE, ("Acc@1", "maximize")),
        ("val_loss_step={b}\nval_loss_step={a} val_loss_epoch={a}", ("val_loss_epoch", "minimize")),
        ("epoch {n} val_dice_loss={a}", ("val_dice_loss", "minimize")),
        ("[12:00:0{n}] Fitting\n[12:00:0{n}] score={b}", ("score", "maximize")),
        ("Validation name=accuracy, value={b}", ("validation_accuracy", "maximize")),
        ("epoch {n} valid HR@10: {a}, valid NDCG@10: {b}", ("valid NDCG@10", "maximize")),
        (
            "eval: split train. error {b}%. misses: 5\neval: split test . error {a}%. misses: 9",
            ("test error", "minimize"),
        ),
        ("Test set loss, accuracy (%): ({a}, {b})", ("test_loss", "minimize")),
        ("{n}, TrAcc={b}, VaAcc={b}", ("VaAcc", "maximize")),
        ("epoch {n} cv_neg_rmse=-{a}", ("cv_neg_rmse", "maximize")),
    ],
)
def test_held_out_metric_is_chosen(tmp_path, template, expected):
    objective = choose_from_output(tmp_path, template)
    assert (objective.name, objective.goal) == expected


@pytest.mark.parametrize(
    "template",
    [
        "epoch {n} loss={a}",
        "epoch {n} train_loss={a} train_f1={b}",
        "epoch {n} - loss: {a} - dice: {b}",
        "val_k={a}",
        "Map: 100%|##| 2/2\nloss={a}",
    ],
)
def test_uncertain_metric_is_not_chosen(tmp_path, template):
    with pytest.raises(HpoError, match="--metric"):
        choose_from_output(tmp_path, template)


def test_number_with_unknown_label_is_offered(tmp_path):
    with pytest.raises(HpoError, match="--metric fitness_mean"):
        choose_from_output(tmp_path, "Fitness (mean) -> {b}")


def test_first_listed_value_is_not_read_under_last_listed_name(tmp_path):
    with pytest.raises(HpoError) as error:
        choose_from_output(tmp_path, "loss, accuracy: {a}, {b}")
    assert str(error.value).count("--metric accuracy") == 1
    assert choose_from_output(tmp_path, "loss, accuracy: {a}, {b}", "accuracy").metric.values == (0.25, 0.5, 0.75)


def test_metric_of_earlier_training_stage_is_not_chosen(tmp_path):
    output = "pretraining\ntest_loss=0.5\nepoch 1 train_loss=0.4\ntest_auc=0.9"
    assert choose_from_output(tmp_path, output, epochs=(1,)).name == "test_auc"


def test_report_count_excludes_other_splits(tmp_path):
    output = "INFO Train set loss: 0.4\nINFO Train set loss: 0.3\nINFO Test set loss: 0.5"
    assert choose_from_output(tmp_path, output, epochs=(1,)).metric.count == 1


def test_validation_metric_with_unknown_goal_is_named(tmp_path):
    with pytest.raises(HpoError, match="val_cost seems to be a validation metric"):
        choose_from_output(tmp_path, "epoch {n} val_cost={a}")


def test_unknown_name_lists_reported_metrics(tmp_path):
    with pytest.raises(HpoError, match=r"(?s)no metric that is named val_los\..*--metric val_loss"):
        choose_from_output(tmp_path, "epoch {n} val_loss={a}", "val_los")
