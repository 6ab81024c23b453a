"""How the values that libraries receive identify options with unusual names."""

import json

import pytest

from hpo_cli.scaffolding.default_ranges import is_learning_rate
from hpo_cli.scaffolding.library_roles import assign_roles
from hpo_cli.scaffolding.options import ScriptOption


@pytest.mark.parametrize(("other_value", "expected_names"), [(0.5, ["--rate"]), (0.01, [])])
def test_only_option_with_optimizer_rate_is_learning_rate(other_value, expected_names):
    options = [ScriptOption("--rate", 0.01), ScriptOption("--noise", other_value)]
    options = assign_roles(options, [("optimizer", "SGD", json.dumps({"lr": 0.01}))])
    assert [option.name for option in filter(is_learning_rate, options)] == expected_names


def test_estimator_parameter_must_match_in_name_and_value():
    record = {"options": [{"name": "C", "value": 0.5, "choices": []}]}
    options = [ScriptOption("--logreg-c", 0.5), ScriptOption("--svm-c", 2.0), ScriptOption("--ratio", 0.5)]
    options = assign_roles(options, [("estimator", "LogisticRegression", json.dumps(record))])
    assert [option.role for option in options] == ["c", None, None]
