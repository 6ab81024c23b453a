"""The cache of encoded trials that samplers read."""

import pytest

from helpers.samplers import build_unit_cube, compute_sphere_loss, run_sampler
from hpo_cli.core.space import SearchSpace


@pytest.mark.slow
def test_encode_calls_are_linear_in_trials(monkeypatch):
    encoded_configs = []
    original_encode = SearchSpace.encode

    def record_encode(self, params):
        encoded_configs.append(params)
        return original_encode(self, params)

    monkeypatch.setattr(SearchSpace, "encode", record_encode)
    run_sampler("tpe", build_unit_cube(3), compute_sphere_loss, 500)
    assert len(encoded_configs) < 3 * 500
