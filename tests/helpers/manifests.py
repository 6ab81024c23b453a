"""Fragments of YAML for the tests of manifest loading."""

from hpo_cli.manifest.loading import load_manifest_file

MANIFEST_PREFIX = "trial: {function: m:f}\nobjective: {goal: minimize}\ntraining: {max_trials: 5}\n"


def build_space_yaml(declarations):
    """Return a manifest whose search space is `declarations`, which start on line 5."""
    return f"{MANIFEST_PREFIX}search_space:\n  {declarations}\n"


def build_multi_frequency_yaml(pop_size, options=None):
    """Return a manifest for multi-frequency selection, with `options` as further YAML key-value pairs."""
    strategy = "strategy: multi_frequency" if options is None else f"strategy: multi_frequency, {options}"
    return f"selection_strategy: {{{strategy}}}\ntraining: {{pop_size: {pop_size}}}\n"


def load_yaml_text(project, text, *overrides):
    """Write `text` to m.yaml in `project`, and load it with the `--set` values `overrides`."""
    return load_manifest_file(project.write_file("m.yaml", text), overrides)
