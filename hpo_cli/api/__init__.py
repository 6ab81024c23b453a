"""The Python interface. `hpo_cli/__init__.py` lists its public names."""
