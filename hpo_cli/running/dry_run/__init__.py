"""`hpo validate --dry-run`: runs short probes in a temporary directory, to find errors before a long run."""
