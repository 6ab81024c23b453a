"""The mutation methods `perturb` and `noise`, migration, and the initial population."""

import numpy as np
import pytest

from helpers.project import PBT_MANIFEST, UNIT_RANGE, resolve_manifest
from hpo_cli.engines.pbt.mutation import Mutator, sample_initial_population

pytestmark = pytest.mark.quick

LOG_SPACE = {"lr": {"min": 1e-8, "max": 1.0, "log": True}}
NUMERIC_SPACE = {"n": {"type": "int", "min": 0, "max": 50}, "size": {"values": [16, 256, 4096]}, "x": UNIT_RANGE}
CONDITIONAL_SPACE = {
    "momentum": UNIT_RANGE | {"when": {"optimizer": "sgd"}},
    "beta": UNIT_RANGE | {"when": {"optimizer": "adam"}},
    "optimizer": {"values": ["sgd", "adam"]},
    "width": {"values": [1, 2, 3], "mutable": False},
}
SGD_PARAMS = {"momentum": 0.5, "optimizer": "sgd", "width": 2}


def sample_mutations(space, params, count=200, **mutation):
    """Return `count` independent mutations of `params`, under the manifest section `mutation`."""
    manifest = resolve_manifest(PBT_MANIFEST | {"search_space": space, "mutation": {"method": "perturb"} | mutation})
    mutator = Mutator(manifest)
    rng = np.random.default_rng(0)
    return [mutator.mutate_params(params, rng, get_strategy=None) for _ in range(count)]


def collect_values(configs, name):
    return {config[name] for config in configs}


@pytest.mark.parametrize("method", ["perturb", "noise"])
@pytest.mark.parametrize("initial_integer", [1, 2])
def test_mutation_moves_discrete_values_within_bounds(method, initial_integer):
    configs = sample_mutations(NUMERIC_SPACE, {"n": initial_integer, "size": 256, "x": 0.95}, method=method)
    assert initial_integer not in collect_values(configs, "n")
    assert all(0 <= config["n"] <= 50 for config in configs)
    assert collect_values(configs, "size") == {16, 4096}
    assert all(0 <= config["x"] <= 1 for config in configs)
    assert max(collect_values(configs, "x")) == 1


@pytest.mark.parametrize("method", ["perturb", "noise"])
def test_mutation_escapes_zero(method):
    configs = sample_mutations(NUMERIC_SPACE, {"n": 0, "size": 4096, "x": 0.0}, method=method)
    assert max(collect_values(configs, "n")) > 0
    assert max(collect_values(configs, "x")) > 0
    assert min(collect_values(configs, "n")) == 0


def test_perturb_multiplies_by_factors():
    configs = sample_mutations(LOG_SPACE, {"lr": 0.25}, factors=[0.5, 2], probability=0.5)
    assert collect_values(configs, "lr") == {0.125, 0.25, 0.5}


def test_noise_follows_log_scale():
    configs = sample_mutations(LOG_SPACE, {"lr": 1e-4}, 2000, method="noise", scale=0.05)
    exponents = np.log10([config["lr"] for config in configs])
    assert exponents.mean() == pytest.approx(-4, abs=0.03)
    assert exponents.std() == pytest.approx(0.4, abs=0.03)


def test_categories_change_only_by_resampling():
    assert collect_values(sample_mutations(CONDITIONAL_SPACE, SGD_PARAMS), "optimizer") == {"sgd"}
    configs = sample_mutations(CONDITIONAL_SPACE, SGD_PARAMS, resample_probability=1.0)
    assert {(config["optimizer"], tuple(config)) for config in configs} == {
        ("sgd", ("momentum", "optimizer", "width")),
        ("adam", ("beta", "optimizer", "width")),
    }
    assert collect_values(configs, "width") == {2}


def test_migration_keeps_immutable_parameters():
    mutator = Mutator(resolve_manifest(PBT_MANIFEST | {"search_space": CONDITIONAL_SPACE}))
    donor_params = {"beta": 0.1, "optimizer": "adam", "width": 3}
    migrant_params = mutator.migrate_params(SGD_PARAMS, donor_params, np.random.default_rng(0))
    assert migrant_params == {"beta": 0.1, "optimizer": "adam", "width": 2}


def test_initial_population_stratifies_initial_range():
    space = {"x": {"min": 0.0, "max": 100.0, "initial": {"min": 10, "max": 20}}, "y": UNIT_RANGE | {"default": 0.25}}
    manifest = resolve_manifest(PBT_MANIFEST | {"search_space": space})
    population = sample_initial_population(manifest, 10, np.random.default_rng(0))
    assert sorted(int(params["x"]) for params in population) == list(range(10, 20))
    assert population[0]["y"] == 0.25
