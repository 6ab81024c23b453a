"""Statistical models that engines and reports share."""
