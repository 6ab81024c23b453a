"""Report a run's results: as a terminal summary, as JSON or CSV, and as an HTML page."""
