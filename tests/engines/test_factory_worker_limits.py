"""How many workers each engine can use."""

import pytest

from helpers.project import SEARCH_MANIFEST, resolve_manifest
from hpo_cli.engines.factory import get_worker_limits

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("engine", "expected"), [("auto", (8, 40)), ("random", (40, 40))])
def test_model_based_engine_limits_default_workers(engine, expected):
    manifest = resolve_manifest(SEARCH_MANIFEST | {"engine": engine, "training": {"max_trials": 40}})
    assert get_worker_limits(manifest) == expected
