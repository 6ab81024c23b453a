"""The plan that `hpo validate` prints."""

import subprocess
import sys


def test_validate_prints_plan_without_heavy_imports(project):
    project.write_experiment("raise SystemExit('imported')", engine="gp_bo")
    script = "import atexit, sys, hpo_cli.cli; atexit.register(lambda: print(*sys.modules)); hpo_cli.cli.main()"
    command = [sys.executable, "-c", script, "validate", "hpo.yaml"]
    process = subprocess.run(command, cwd=project.path, capture_output=True, text=True)
    assert process.returncode == 0
    assert "minimize loss" in process.stdout
    assert "6 trials" in process.stdout
    imported_modules = set(process.stdout.splitlines()[-1].split())
    assert not {"torch", "scipy", "plotly", "ray", "train"} & imported_modules
