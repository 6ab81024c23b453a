"""Which options `hpo init` searches."""

import pytest

from hpo_cli.scaffolding.objective_selection import ObjectiveCandidate
from hpo_cli.scaffolding.options import Channel, ScriptOption
from hpo_cli.scaffolding.parameter_selection import select_search_space
from hpo_cli.worker.metrics.discovery import DiscoveredMetric

pytestmark = pytest.mark.quick


def select_declarations(defaults, metric="val_loss", **choices):
    options = [ScriptOption(f"--{name}", value, choices=choices.get(name, ())) for name, value in defaults.items()]
    objective = ObjectiveCandidate(metric, "minimize", DiscoveredMetric(metric, None, 1))
    return {option.manifest_key: value for option, value in select_search_space(options, objective, ()).items()}


@pytest.mark.parametrize(
    ("defaults", "expected_names"),
    [
        ({"dropout": 0.1, "min_lr": 1e-6, "warmup_lr": 1e-5, "lr": 0.1, "epochs": 9}, ["lr", "dropout"]),
        ({"eta": 1.0, "lr": 0.1}, ["lr"]),
        ({"lr_model": 0.1, "lr_decay": 0.9, "lr_step": 3}, ["lr_model"]),
        ({"val_loader.batch_size": 8, "final_learning_rate": 0.1, "image_width": 28, "step_size": 30}, []),
        ({"step_size": 0.1, "forest_max_depth": 6}, ["step_size", "forest_max_depth"]),
        ({"trainloader.batch_size": 8, "valloader.batch_size": 8}, ["trainloader.batch_size"]),
        ({"batch_size": 8, "export_batch_size": 8}, ["batch_size"]),
        ({"lr": None, "lr_base": 0.1}, ["lr_base"]),
        (
            {"actor_lr": 0.1, "critic_lr": 0.1, "gamma": 0.99, "ent_coef": 0.0},
            ["actor_lr", "critic_lr", "gamma", "ent_coef"],
        ),
        ({"lora.dropout": 0.1, "lora.r": 8, "lora.alpha": 16}, ["lora.r", "lora.alpha", "lora.dropout"]),
        ({"subsample": 1.0, "n_estimators": 99, "max_depth": 6, "eta": 0.3}, ["eta", "max_depth", "subsample"]),
        ({"eval.batch_size": 8, "test_batch_size": 8, "loss.gamma": 0.9, "label_smoothing": 0.1}, []),
    ],
)
def test_usual_parameters_are_searched_in_order(defaults, expected_names):
    assert list(select_declarations(defaults)) == expected_names


@pytest.mark.parametrize(("role", "is_searched"), [(None, False), ("alpha", True)])
def test_ambiguous_keyword_is_searched_only_if_an_estimator_receives_it(role, is_searched):
    option = ScriptOption("draw.alpha", 0.5, "literals", Channel.GLOBALS, role=role)
    objective = ObjectiveCandidate("val_error", "minimize", DiscoveredMetric("val_error", None, 1))
    assert (option in select_search_space([option], objective, ())) == is_searched


def test_averaging_step_does_not_exceed_one():
    assert select_declarations({"tau": 1.0})["tau"]["max"] == 1


def test_label_smoothing_is_searched_under_a_score():
    assert list(select_declarations({"label_smoothing": 0.1}, "val_error")) == ["label_smoothing"]


@pytest.mark.parametrize(
    ("metric", "given_indices", "is_searched"),
    [("val_error", (), True), ("val_error", (2,), False), ("val_loss", (), False)],
)
def test_model_group_is_searched_under_a_score_unless_given(metric, given_indices, is_searched):
    group = ScriptOption("model", "mlp", "hydra", choices=("cnn", "mlp"), given_indices=given_indices)
    objective = ObjectiveCandidate(metric, "minimize", DiscoveredMetric(metric, None, 1))
    assert (group in select_search_space([group], objective, ())) == is_searched


def test_unset_learning_rate_stays_unset_in_baseline():
    declaration = select_declarations({"lr": None})["lr"]
    assert declaration["default"] is None
    assert 0.001 in declaration["values"]


def test_long_list_of_choices_is_reduced_to_common_ones():
    choices = ("adamw_xla", "adamw", "adamw_npu", "lion_8bit", "sgd", "lomo", "galore")
    assert select_declarations({"optim": "sgd"}, optim=choices)["optim"]["values"] == ["adamw", "sgd"]
