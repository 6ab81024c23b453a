"""Rules for each parameter of the search space, and for the conditions between parameters."""

from collections.abc import Iterator
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from hpo_cli.core.parameter import Parameter, is_number, to_hashable
from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath, suggest_choice
from hpo_cli.manifest.schema import Manifest, ParameterConfig, RangeConfig
from hpo_cli.manifest.value_types import format_for_error, is_numeric_string

_MAX_LEVEL_COUNT = 2**48  # Above this, adjacent levels map to the same floating-point coordinate.


def check_parameters(manifest: Manifest) -> Iterator[Diagnostic]:
    """Check each entry of `manifest.search_space`, and then the `when` conditions."""
    valid_parameters: dict[str, Parameter] = {}
    for name, config in manifest.search_space.items():
        path: KeyPath = ("search_space", name)
        if config.expr:
            yield from _check_derived_parameter(path, config)
        else:
            check_domain = _check_range if config.values is None else _check_value_list
            diagnostics = list(check_domain(path, config))
            yield from diagnostics
            if all(diagnostic.is_warning for diagnostic in diagnostics):
                valid_parameters[name] = config.build_parameter(name)
                for diagnostic in _check_options(path, config, valid_parameters[name]):
                    yield replace(diagnostic, depends_on=(path,))
        if not name.strip():
            yield Diagnostic(path, "a parameter needs a name")
        if name in manifest.trial.args:
            yield Diagnostic(("trial", "args", name), "is also in search_space; remove one of the two")
    for name in manifest.search_space:
        yield from _check_conditions(manifest, name, valid_parameters)
    try:
        TopologicalSorter({name: config.when for name, config in manifest.search_space.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1]
        message = f"conditions form a cycle ({' -> '.join(cycle)}); remove one"
        yield Diagnostic(("search_space", cycle[0], "when"), message)


def describe_out_of_domain(value: object, parameter: Parameter) -> str:
    """Return the error message for a `value` that is not in the domain of `parameter`."""
    if parameter.values:
        choices = [item if isinstance(item, str) else format_for_error(item) for item in parameter.values[:100]]
        hint = suggest_choice(value, choices)
    else:
        hint = f"choose from {parameter.low} to {parameter.high}"
        if parameter.level_count:
            hint += f" in steps of {parameter.step or 1}"
    return f"{format_for_error(value)} is not a value of {parameter.name}; {hint}"


def _check_derived_parameter(path: KeyPath, config: ParameterConfig) -> Iterator[Diagnostic]:
    for key in sorted(config.model_fields_set - {"expr", "when", "flag", "words"}):
        hint = "write int(...) or float(...) around it" if key == "type" else "remove one of them"
        yield Diagnostic((*path, key), f"has no effect beside `expr`; {hint}")


def _check_range(path: KeyPath, config: ParameterConfig) -> Iterator[Diagnostic]:
    """Check a parameter that is declared by `min` and `max`."""
    low, high = config.min, config.max
    step = config.step
    if low is None or high is None:
        yield Diagnostic(path, "needs `min` and `max`, or `values`", depends_on=(path,))
        return
    if low > high:
        yield Diagnostic((*path, "min"), f"min ({low}) is above max ({high}); swap them")
    if config.log == "reverse" and (high >= 1 or config.type == "int"):
        yield Diagnostic((*path, "max"), "must be below 1 with `log: reverse`, as in {min: 0.9, max: 0.9999}")
    if config.log is True and low <= 0:
        message = "must be above 0 with `log: true`; bounds are real values (1e-5), not exponents"
        yield Diagnostic((*path, "min"), message)
    if config.type is None and isinstance(low, int) and isinstance(high, int) and not isinstance(step, float):
        yield Diagnostic(path, "integer bounds are ambiguous; add `type: int` or `type: float`", depends_on=(path,))
    if config.type == "int":
        for key, value in (("min", low), ("max", high), ("step", step or 1)):
            if value != int(value) or abs(value) > _MAX_LEVEL_COUNT:
                yield Diagnostic((*path, key), f"must be an integer within ±{_MAX_LEVEL_COUNT:.1e} with `type: int`")
    if step is None:
        return
    if step <= 0:
        yield Diagnostic((*path, "step"), "must be greater than 0")
    elif config.log and not (config.type == "int" and step == 1):
        yield Diagnostic((*path, "step"), "cannot go with `log: true`; remove one, or list the `values`")
    elif step > high - low + abs(high) * 1e-12 and low < high:  # The tolerance covers rounding in `high - low`.
        yield Diagnostic((*path, "step"), "is wider than the range; make it smaller")
    elif max(abs(low), abs(high)) / step > _MAX_LEVEL_COUNT:
        yield Diagnostic((*path, "step"), "is too fine for these bounds; remove it")


def _check_value_list(path: KeyPath, config: ParameterConfig) -> Iterator[Diagnostic]:
    """Check a parameter that is declared by `values`, including common YAML mistakes."""
    for key in ("min", "max", "type", "log", "step"):
        if config.is_set(key):
            yield Diagnostic((*path, key), "has no effect beside `values`; remove one of them")
    values = config.values or []
    values_path = (*path, "values")
    seen_values = set()
    for value in values:
        if to_hashable(value) in seen_values:
            yield Diagnostic(values_path, f"lists {format_for_error(value)} twice; keep one")
        seen_values.add(to_hashable(value))

    quoted_numbers = list(filter(is_numeric_string, values))[:50]
    if quoted_numbers and all(is_number(value) or value in quoted_numbers for value in values):
        example = format_for_error(quoted_numbers[0])
        message = f"{example} is in quotes, so the trial gets text; remove the quotes if it is a number"
        yield Diagnostic(values_path, message, is_warning=True)
    strings = [value for value in values if isinstance(value, str)]
    if any(string.startswith("(") and ")" not in string for string in strings):
        yield Diagnostic(values_path, "YAML has no tuples; write lists, as in [[64, 64], [32]]")
    if len(values) == len(strings) == 1:
        tokens = strings[0].split()
        if len(tokens) > 1 and all(map(is_numeric_string, tokens)):
            yield Diagnostic(values_path, "is one piece of text; put commas between the numbers")
    if "None" in values:
        yield Diagnostic(values_path, "`None` is text here; write `null` for Python's None", is_warning=True)


def _check_options(path: KeyPath, config: ParameterConfig, parameter: Parameter) -> Iterator[Diagnostic]:
    """Check the keys of `config` that must agree with the domain of `parameter`, which was built from it."""
    if config.step and not parameter.contains_value(config.max):
        last_value = parameter.get_value(parameter.get_level(config.max))
        yield Diagnostic((*path, "step"), f"does not divide the range, so values end at {last_value}", is_warning=True)
    if config.is_set("default") and not parameter.contains_value(config.default):
        yield Diagnostic((*path, "default"), describe_out_of_domain(config.default, parameter))
    if config.flag and not _is_boolean(parameter):
        yield Diagnostic((*path, "flag"), "needs `values: [true, false]`")
    if config.words and not any(isinstance(value, list) for value in parameter.values):
        yield Diagnostic((*path, "words"), "needs lists among the `values`, as in [[64], [128, 64]]")
    if config.initial:
        yield from _check_initial_range((*path, "initial"), config.initial, parameter)


def _is_boolean(parameter: Parameter) -> bool:
    return bool(parameter.values) and set(map(to_hashable, parameter.values)) <= {"true", "false"}


def _check_initial_range(path: KeyPath, initial: RangeConfig, parameter: Parameter) -> Iterator[Diagnostic]:
    """Check that `initial`, the range of PBT's initial population, lies within the domain of `parameter`."""
    bounds = [bound for bound in (initial.min, initial.max) if bound is not None]
    if initial.values is None and (parameter.kind == "category" or not bounds):
        yield Diagnostic(path, "needs `values`" if parameter.values else "needs `min` and `max`")
    elif initial.values is not None and bounds:
        yield Diagnostic(path, "takes either `values`, or `min` and `max`")
    else:
        for value in initial.values or bounds:
            if not parameter.contains_value(value):
                yield Diagnostic(path, describe_out_of_domain(value, parameter))
        if len(bounds) == 2 and bounds[0] > bounds[1]:
            yield Diagnostic(path, "min is above max; swap them")


def _check_conditions(manifest: Manifest, name: str, valid_parameters: dict[str, Parameter]) -> Iterator[Diagnostic]:
    """Check the `when` of parameter `name`. A parent that is not in `valid_parameters` has its own error."""
    config = manifest.search_space[name]
    for parent_name, values in config.when.items():
        path = ("search_space", name, "when", parent_name)
        depends_on = (("search_space", parent_name),)
        if parent_name not in manifest.searched_parameters:
            hint = suggest_choice(parent_name, manifest.searched_parameters)
            yield Diagnostic(path, f"is not a searched parameter; {hint}", depends_on=depends_on)
            continue
        parent = valid_parameters.get(parent_name)
        if parent is None:
            continue
        if parent.level_count is None:
            message = "is continuous, so it never equals a value; give it `values` or a `step`"
            yield Diagnostic(path, message, depends_on=depends_on)
            continue
        for value in values:
            if not parent.contains_value(value):
                yield Diagnostic(path, describe_out_of_domain(value, parent), depends_on=depends_on)
        if not config.mutable and manifest.search_space[parent_name].mutable:
            message = f"an immutable parameter cannot depend on a mutable one; add `mutable: false` to {parent_name}"
            yield Diagnostic(path, message, depends_on=depends_on)
