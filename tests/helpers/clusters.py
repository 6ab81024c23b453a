"""Helpers for the tests that start real Ray and Slurm clusters."""

import os
import re

import psutil
import pytest

from helpers.project import REPOSITORY_ROOT


def require_network_isolation():
    """Fail the test unless loopback is the only active interface and Ray's usage statistics are off."""
    interfaces = psutil.net_if_stats()
    external_interfaces = [name for name, stats in interfaces.items() if stats.isup and name != "lo"]
    if external_interfaces or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        pytest.fail("a cluster may only start in a loopback-only network namespace: use tests/isolated.sh")


def find_recipe_script(text):
    """Return the only shell script in docs/clusters.md that contains `text`."""
    scripts = re.findall(r"```sh\n(.*?)```", (REPOSITORY_ROOT / "docs/clusters.md").read_text(), re.DOTALL)
    (script,) = [script for script in scripts if text in script]
    return script
