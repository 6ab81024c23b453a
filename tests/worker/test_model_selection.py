"""Which report describes the model that a script ends with, from one trial's output and framework."""

import pytest

from helpers.printed_output import PrintedTrial
from hpo_cli.runtime.frameworks import SANITY_CHECK_END, SANITY_CHECK_START
from hpo_cli.worker.framework_evaluations import FrameworkTraining

pytestmark = pytest.mark.quick

LOSSES = (0.913, 0.524, 0.635, 0.746)
ACCURACIES = (0.51, 0.72, 0.83, 0.64)


def format_epochs(template="epoch {epoch} val_loss={loss} val_acc={accuracy}", losses=LOSSES):
    rows = enumerate(zip(losses, ACCURACIES, strict=False))
    lines = [template.format(index=i, epoch=i + 1, loss=loss, accuracy=accuracy) for i, (loss, accuracy) in rows]
    return "\n".join(lines) + "\n"


EPOCHS = format_epochs()
KERAS = format_epochs("Epoch {epoch}/9\n4/4 - 0s - 9ms/step - loss: 0.1 - val_acc: {accuracy} - val_loss: {loss}")
LIGHTGBM = format_epochs("[{epoch}]\tval_loss: {loss}") + "Early stopping, best iteration is:\n[2]\tval_loss: 0.524\n"
CATBOOST = format_epochs("{index}:\tlearn: 0.1\ttest: {loss}\tbest: 0.524 (1)\ttotal: 5ms")
RESTORING_OUTPUTS = {
    "LightGBM": LIGHTGBM,
    "LightGBM at its last round": LIGHTGBM.replace("Early stopping, best", "Did not meet early stopping. Best"),
    "Keras": KERAS + "Epoch 4: early stopping\nRestoring model weights from the end of the best epoch: 2.",
    "Keras 2": KERAS + "Restoring model weights from the end of the best epoch.\nEpoch 00004: early stopping",
    "Transformers": EPOCHS + "Loading best model from out/checkpoint-20 (score: 0.5241234).",
    "Lightning": EPOCHS + "Metric val_loss did not improve in 2 records. Best score: 0.524. Signaling Trainer to stop.",
    "plain restore": EPOCHS + "Reloading the best checkpoint",
    "restore by epoch": EPOCHS + "Restored the weights from epoch 2",
    "best epoch": EPOCHS + "Best epoch: 2",
    "best model": EPOCHS + "The valid loss on best model is 0.524",
    "summary after running bests": EPOCHS.replace("0.72\n", "0.72\nnew best val_loss=0.524\n")
    + "Done, best val_loss=0.524",
}


@pytest.mark.parametrize("text", RESTORING_OUTPUTS.values(), ids=RESTORING_OUTPUTS)
def test_announced_best_report_is_selected(text):
    final_model = PrintedTrial(text).resolve_final_model()
    assert final_model.metrics["val_loss"] == 0.524
    assert "step 2 of 4" in final_model.note


@pytest.mark.parametrize("name", ["Keras", "Transformers", "Lightning", "restore by epoch", "best epoch"])
def test_objective_follows_model_selected_by_other_metric(name):
    assert PrintedTrial(RESTORING_OUTPUTS[name], "val_acc", goal="maximize").read_value() == 0.72


@pytest.mark.parametrize(
    "text",
    [
        EPOCHS,
        "Loading best model from pretrained/\nearly stopping after 5 epochs\n" + EPOCHS,
        EPOCHS.replace("0.83\n", "0.83\nReloading the best model, and halving the rate\n"),
        format_epochs("epoch {epoch} val_loss={loss}\nbest epoch so far: 2"),
        format_epochs("epoch {epoch} val_loss={loss}\nThe best model so far has 0.524"),
        EPOCHS + "Early stopping is disabled",
        EPOCHS + "Early stopping\nFinal val_loss=0.746",
    ],
)
def test_last_report_stands_without_restore(text):
    trial = PrintedTrial(text)
    assert trial.read_value() == 0.746
    assert not trial.resolve_final_model().keeps_best


@pytest.mark.parametrize(
    ("save_counts", "expected"),
    [([2], "best"), ([4, 2], "best"), ([], "none"), ([1], "other"), ([4], "other"), (None, "other")],
    ids=["on improvement", "best and last", "no file", "at the end", "every epoch", "unseen"],
)
def test_saved_model_is_identified_by_save_count(save_counts, expected):
    final_model = PrintedTrial(EPOCHS + "Early stopping").resolve_final_model(save_counts=save_counts)
    assert final_model.candidates[0]["saved"] == expected


def test_single_save_does_not_identify_first_report():
    final_model = PrintedTrial(format_epochs(losses=(0.5, 0.6, 0.7))).resolve_final_model(save_counts=[1])
    assert final_model.candidates[0]["saved"] == "undecided"


@pytest.mark.parametrize(("save_count", "is_valued_at_best"), [(4, True), (2, False)])
def test_folds_that_stop_early_need_saved_best_models(save_count, is_valued_at_best):
    folds = (EPOCHS, format_epochs(losses=(0.81, 0.42, 0.53, 0.64)))
    trial = PrintedTrial("".join(f"{fold}Early stopping\n" for fold in folds), aggregate="mean")
    assert (trial.resolve_final_model(save_counts=[save_count]) is not None) == is_valued_at_best


def test_final_evaluation_overrides_announcement():
    assert PrintedTrial(EPOCHS + "Restoring the best weights\nFinal val_loss=0.531").read_value() == 0.531


def test_explicit_last_overrides_announcement():
    assert PrintedTrial(LIGHTGBM, aggregate="last").read_value() == 0.746


@pytest.mark.parametrize(("ending", "expected"), [("\nShrink model to first 2 iterations.", 0.524), ("", 0.746)])
def test_catboost_keeps_best_only_if_shrunk(ending, expected):
    assert PrintedTrial(CATBOOST + "bestTest = 0.524\nbestIteration = 1" + ending, "test").read_value() == expected


def test_best_iteration_that_was_not_printed_is_selected():
    text = "[50]\tval_loss: 0.61\n[100]\tval_loss: 0.65\nEarly stopping, best iteration is:\n[73]\tval_loss: 0.58"
    assert PrintedTrial(text).read_value() == 0.58


@pytest.mark.parametrize("progress", ["", "[50]\tval_loss: 0.9\n"])
def test_folds_are_separated_by_their_best_iterations(progress):
    folds = [(20, 0.52), (30, 0.42)]
    text = "".join(
        f"{progress}Early stopping, best iteration is:\n[{index}]\tval_loss: {loss}\n" for index, loss in folds
    )
    assert [fix.value for fix in PrintedTrial(text).list_working_fixes()] == pytest.approx([0.47, 0.42])


def test_each_fold_contributes_its_best_model():
    text = LIGHTGBM + LIGHTGBM.replace("0.524", "0.424")
    assert PrintedTrial(text, aggregate="mean").read_value() == pytest.approx(0.474)
    assert [fix.value for fix in PrintedTrial(text).list_working_fixes()] == pytest.approx([0.474, 0.424])


@pytest.mark.parametrize(
    "opening",
    [
        "Sanity Checking: val_loss=0.01\n",
        "val_loss=0.01 (sanity check)\n",
        "Sanity Checking DataLoader 0: 100%\nval_loss=0.01\n",
        "Before training: val_loss=0.01\n",
        f"{SANITY_CHECK_START}\nval_loss=0.01\n{SANITY_CHECK_END}\n",
        "epoch 0 val_loss=0.01\n",
        "Sanity Checking DataLoader 0: 100%\n",
        "sanity check passed\n",
    ],
)
def test_sanity_check_is_no_report(opening):
    assert PrintedTrial(opening + format_epochs("epoch {index} val_loss={loss}")).read_curve() == list(LOSSES)


def test_sanity_flag_marks_only_its_record():
    text = format_epochs('{{"val_loss": {loss}, "sanity": false}}').replace("false", "true", 1)
    assert PrintedTrial(text).read_curve() == list(LOSSES[1:])


def test_only_evaluation_is_reported_despite_label():
    assert PrintedTrial("sanity run: val_loss=0.3").read_curve() == [0.3]


CURVES = {"train-l2": [0.9, 0.4, 0.3, 0.2, 0.1], "valid-l2": [0.91301, 0.50002, 0.52403, 0.63504, 0.74605]}


@pytest.mark.parametrize(("final_index", "expected"), [(1, 0.50002), (4, 0.74605)])
def test_framework_curve_is_matched_by_value(final_index, expected):
    training = FrameworkTraining("XGBoost", CURVES, final_index, keeps_best=final_index < 4)
    assert PrintedTrial(EPOCHS + "Best epoch: 2").read_value([training]) == expected


def test_unrelated_framework_training_is_ignored():
    training = FrameworkTraining("XGBoost", {"valid-l2": [3.0, 2.0, 2.5]}, 1, keeps_best=True)
    assert PrintedTrial(EPOCHS).read_value([training]) == 0.746


def test_single_score_of_script_overrides_framework():
    training = FrameworkTraining("XGBoost", CURVES, 1, keeps_best=True)
    assert PrintedTrial("val_loss=0.746").read_value([training]) == 0.746
