"""Rules for the parameter that is marked `fidelity: true`."""

from collections.abc import Iterator

from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath
from hpo_cli.manifest.schema import Manifest, ParameterConfig


def check_fidelity(manifest: Manifest, is_space_valid: bool) -> Iterator[Diagnostic]:
    """Check the fidelity parameter of `manifest`. Its domain is checked only if `is_space_valid`."""
    names = [name for name, config in manifest.searched_parameters.items() if config.fidelity]
    for name in names[1:]:
        yield Diagnostic(("search_space", name, "fidelity"), f"{names[0]} is the fidelity already; mark only one")
    if not names:
        return
    name = names[0]
    path: KeyPath = ("search_space", name)
    if manifest.is_pbt or not manifest.engine.is_adaptive:
        yield Diagnostic((*path, "fidelity"), "needs the engine `auto`, `gp_bo` or `tpe`; use one, or remove this")
    if len(manifest.searched_parameters) == 1:
        yield Diagnostic((*path, "fidelity"), "leaves no parameter to tune; add one, or remove this")
    for child_name, child in manifest.search_space.items():
        if name in child.when:
            message = f"cannot depend on the fidelity {name}, since every size needs the same parameters; remove it"
            yield Diagnostic(("search_space", child_name, "when"), message)
    if is_space_valid:
        yield from _check_domain(path, name, manifest.search_space[name])


def _check_domain(path: KeyPath, name: str, config: ParameterConfig) -> Iterator[Diagnostic]:
    if config.min is None or config.max is None:
        yield Diagnostic((*path, "values"), "cannot go with `fidelity`; give `min` and `max`, and a `step` if needed")
        return
    if config.when:
        yield Diagnostic((*path, "when"), "cannot go with `fidelity`, which every trial needs; remove one of them")
    if not 0 < config.min < config.max:
        yield Diagnostic((*path, "min"), "must be above 0 and below `max` with `fidelity`; try a tenth of `max`")
    elif not config.build_parameter(name).contains_value(config.max):
        yield Diagnostic((*path, "step"), "must divide `max` − `min` with `fidelity`, since the winner runs at `max`")
    if config.is_set("default") and config.default != config.max:
        message = f"has no effect with `fidelity`: the baseline runs at `max` ({config.max})"
        yield Diagnostic((*path, "default"), message, is_warning=True)
