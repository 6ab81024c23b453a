"""Types shared by every layer: the search space, trials, events, objectives and budgets."""
