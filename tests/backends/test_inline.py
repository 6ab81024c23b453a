"""The backend that runs trials in the runner's process."""

from contextlib import closing

import pytest

from helpers.project import SEARCH_MANIFEST, resolve_manifest
from hpo_cli.backends.base import BackendConfig
from hpo_cli.backends.inline import InlineBackend
from hpo_cli.running.jobs import build_spec, plan_workers
from hpo_cli.worker.job import Job

pytestmark = pytest.mark.quick


def test_cancel_affects_only_listed_trials(tmp_path):
    manifest = resolve_manifest(SEARCH_MANIFEST | {"resources": {"backend": "inline"}})
    spec = build_spec(manifest, tmp_path, str(tmp_path), str(tmp_path / "workspace"))
    with closing(InlineBackend(BackendConfig(manifest.resources, plan_workers(manifest)))) as backend:
        backend.submit(Job(7, spec, {}, 0, str(tmp_path / "7"), None))
        backend.cancel(3)
        assert not backend.has_free_slot()
        backend.cancel(3, 7)
        assert backend.has_free_slot()
