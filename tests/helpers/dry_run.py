"""Runs `hpo validate --dry-run`."""


def execute_dry_run(project, source, base, *options, exit_code, **sections):
    """Return the dry run's stdout and stderr, after checking that it created no run directory."""
    project.write_experiment(source, base, **sections)
    process = project.run_cli("validate", "hpo.yaml", "--dry-run", *options, exit_code=exit_code)
    assert not (project.path / "runs").exists(), "the dry run created a run directory"
    return process.stdout + process.stderr
