"""The names and patterns of numbers that a script prints in prose."""

import re

import pytest

from hpo_cli.scaffolding.phrase_metrics import discover_phrase_metrics


@pytest.mark.parametrize(
    ("line", "expected_values"),
    [
        ("Test set loss, accuracy (%): (2.16, 27.00)", {"test_loss": 2.16, "test_accuracy": 27}),
        ("epoch 3 train/val loss: 0.5 / 0.75", {"train_loss": 0.5, "val_loss": 0.75}),
        ("Accuracy (%): train 91.5, test 88.5", {"train_accuracy": 91.5, "test_accuracy": 88.5}),
        ("Accuracy is 0.8 on test, 0.9 on train", {"test_accuracy": 0.8, "train_accuracy": 0.9}),
        ("Reached 92.5% accuracy on the validation set", {"validation_accuracy": 92.5}),
        ("Validation AUC (macro) -> 0.75", {"validation_auc": 0.75}),
        ("Test F1 after 3 epochs: 0.5", {"test_f1": 0.5}),
        ("Valid MRR at step 80: 0.3", {"valid_mrr": 0.3}),
        ("Best test accuracy so far: 0.5", {"test_best_accuracy": 0.5}),
        ("Validation loss decreased (0.5 --> 0.4)", {"validation_decreased": 0.5}),
        ("Test loss computed in: 0.5 s", {}),
        ("12:30:01 epoch 3 val_loss=0.5 lr: 0.1", {}),
    ],
)
def test_labelled_numbers_are_named_and_captured(line, expected_values):
    metrics = discover_phrase_metrics([line])
    captured_values = {metric.name: float(re.search(metric.pattern, line)[1]) for metric in metrics}
    assert captured_values == expected_values


def test_pattern_includes_label_after_number():
    (metric,) = discover_phrase_metrics(["0.9 accuracy on the test set"])
    assert not re.search(metric.pattern, "0.95 accuracy on the train set")
