"""Filling in a manifest's defaults."""

import pytest

from helpers.manifests import build_multi_frequency_yaml, load_yaml_text

pytestmark = pytest.mark.quick


def test_multi_frequency_resolves_defaults(project):
    text = """
        tournament_selection: {strategy: multi_frequency, n_subpopulations: 4}
        training: {pop_size: 40, evo_steps: 5}
    """
    loaded = load_yaml_text(project, text)
    assert loaded.manifest.selection_strategy.model_dump(exclude_unset=True) == {
        "strategy": "multi_frequency",
        "n_subpopulations": 4,
        "evolution_frequency_ratios": [1, 5, 10, 15],
        "n_winners": 2,
        "n_survivors": 0,
        "n_open_for_migration": 2,
        "n_losers": 6,
    }
    assert not loaded.warnings


def test_multi_frequency_warns_on_unreachable_ratio(project):
    loaded = load_yaml_text(project, build_multi_frequency_yaml(16, "evolution_frequency_ratios: [1, 50]"))
    assert "50 exceeds the run's 11 selections" in loaded.warnings[0]


@pytest.mark.parametrize(
    ("section", "expected"),
    [("", 100), ("early_stopping: auto", 40), ("early_stopping: {min_steps: 30}", 30)],
)
def test_report_steps_follow_early_stopping(project, section, expected):
    loaded = load_yaml_text(project, f"engine: tpe\ntraining: {{max_steps: 1000}}\n{section}")
    assert loaded.manifest.training.report_steps == expected
