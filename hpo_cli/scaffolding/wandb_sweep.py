"""`hpo import`: converts a W&B sweep file to a manifest."""

import re
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import Any

from hpo_cli.core.errors import UsageError
from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath, ManifestError
from hpo_cli.manifest.loading import read_yaml_file
from hpo_cli.manifest.schema import MAX_NAME_LENGTH
from hpo_cli.manifest.value_types import parse_number
from hpo_cli.scaffolding.wandb_distributions import convert_distribution
from hpo_cli.scaffolding.yaml_formatting import escape_braces, format_command_scalar, format_flow_value

_ENGINE_BY_METHOD = {"bayes": "auto", "random": "random", "grid": "grid"}
_DEFAULT_COMMAND = ["${env}", "${interpreter}", "${program}", "${args}"]
_MACRO_EXPANSIONS = {
    "${env}": [],
    "${interpreter}": ["python"],
    "${args}": ["{args}"],
    "${args_no_boolean_flags}": ["{args}"],
    "${args_no_hyphens}": ["{overrides}"],
    "${args_json}": ["{params_json}"],
    "${args_json_file}": ["{params_file}"],
}
# Macros that expand once for each parameter, whose name replaces `NAME`.
_PER_PARAMETER_EXPANSIONS = {
    "${args_no_equals}": ["--NAME", "{NAME}"],
    "${args_append_hydra}": ["+NAME={NAME}"],
    "${args_override_hydra}": ["++NAME={NAME}"],
}
# How the agent writes one top-level parameter under each macro. `VALUE` is its Python `str`.
_AGENT_ARGUMENT_FORMATS = {
    "${args}": ["--NAME=VALUE"],
    "${args_no_boolean_flags}": ["--NAME=VALUE"],
    "${args_no_equals}": ["--NAME", "VALUE"],
}
_SUPPORTED_KEYS = (
    "name",
    "description",
    "method",
    "metric",
    "metrics",
    "parameters",
    "program",
    "command",
    "run_cap",
    "early_terminate",
)
_DEFAULT_MAX_TRIALS = 50


def import_sweep(path: Path) -> tuple[str, list[str]]:
    """Convert the sweep file at `path`. Return the manifest's text, and notes on what was dropped or assumed."""
    data, source_map, diagnostics = read_yaml_file(path)
    if not isinstance(data.get("parameters"), dict):
        raise UsageError(f"{path} is not a W&B sweep file: it has no `parameters`")
    converter = _SweepConverter(data)
    try:
        manifest_text = converter.render_manifest()
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        message = f"cannot be read ({error}); see W&B's sweep configuration"
        converter.diagnostics.append(Diagnostic(converter.current_path, message))
    diagnostics += converter.diagnostics
    if diagnostics:
        raise ManifestError(source_map, diagnostics)
    return manifest_text, converter.notes


def _format_nested_template(name: str, spec: dict[str, Any]) -> str:
    """Return a command template for the Python literal of the parameter `name`, which `spec` may nest."""
    if "parameters" not in spec:
        return f"{{{name}!r}}"
    items = (f"{key!r}: {_format_nested_template(f'{name}.{key}', child)}" for key, child in spec["parameters"].items())
    return "{{" + ", ".join(items) + "}}"


class _SweepConverter:
    """Converts a sweep section by section, collecting `notes` and `diagnostics`.

    The sweep has no schema, so malformed data raises an exception, which is attributed to `current_path`.
    """

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = {key: value for key, value in data.items() if value is not None}
        self._search_space: dict[str, dict[str, Any]] = {}
        self._constants: dict[str, Any] = {}
        self.notes: list[str] = []
        self.diagnostics: list[Diagnostic] = []
        self.current_path: KeyPath = ()
        for key in self._data:
            if key not in _SUPPORTED_KEYS:
                self._record_dropped_key(key)

    def render_manifest(self) -> str:
        self._convert_parameters(self._read_section("parameters", {}), ("parameters",), "")
        command = self._convert_command()
        lines = [f"# {line}" for line in str(self._data.get("description", "")).splitlines()]
        if "name" in self._data:
            lines.append(f"name: {format_flow_value(str(self._data['name'])[:MAX_NAME_LENGTH])}")
        engine_name = self._convert_method()
        lines += [
            f"engine: {engine_name}",
            "trial:",
            f"  command: {format_command_scalar(command)}",
            "  metrics_from: wandb  # Parameters reach wandb.config, and wandb.log reports. No account is needed.",
        ]
        if self._constants:
            lines.append("  args:")
            for name, value in self._constants.items():
                lines.append(f"    {format_flow_value(name)}: {format_flow_value(value)}")
        lines += [f"objective: {format_flow_value(self._convert_objectives())}", "search_space:"]
        for name, declaration in self._search_space.items():
            lines.append(f"  {format_flow_value(name)}: {format_flow_value(declaration)}")
        if not self._search_space:
            self.notes.append("Every parameter is a constant. Add one to tune to `search_space`.")
        lines += self._render_budget(engine_name)
        lines += self._render_early_stopping()
        return "\n".join(lines) + "\n"

    def _read_section(self, key: str, default: Any) -> Any:
        self.current_path = (key,)
        return self._data.get(key, default)

    def _record_dropped_key(self, key: str) -> None:
        self.notes.append(f"`{key}` has no counterpart, and is left out.")

    def _convert_parameters(self, parameters: dict[str, Any], path: KeyPath, name_prefix: str) -> None:
        """Add `parameters`, found at `path`, to the search space or the constants, with dotted names for nesting."""
        for key, spec in parameters.items():
            name = f"{name_prefix}{key}"
            self.current_path = (*path, str(key))
            if not isinstance(spec, dict):
                message = "must be a mapping such as {value: 1} or {min: 0, max: 1}"
                self.diagnostics.append(Diagnostic(self.current_path, message))
            elif "parameters" in spec:
                self._convert_parameters(spec["parameters"], (*self.current_path, "parameters"), f"{name}.")
            elif "value" in spec:
                self._constants[name] = spec["value"]
            else:
                try:
                    self._search_space[name], note = convert_distribution(spec)
                except KeyError as error:
                    self.diagnostics.append(Diagnostic(self.current_path, f"needs `{error.args[0]}`, or `values`"))
                    continue
                if note:
                    self.notes.append(f"{name}: {note}.")

    def _convert_method(self) -> str:
        method = str(self._read_section("method", "bayes")).lower()
        if method not in _ENGINE_BY_METHOD:
            self.notes.append(f"The method `{method}` has no counterpart, so the engine is auto.")
        return _ENGINE_BY_METHOD.get(method, "auto")

    def _convert_objectives(self) -> dict[str, Any] | list[dict[str, Any]]:
        """Convert `metrics`, which lists a sweep's objectives and takes precedence, or else `metric`."""
        metrics = self._read_section("metrics", None) or [self._read_section("metric", {})]
        objectives = [self._convert_metric(metric) for metric in metrics]
        if len(objectives) == 1:
            return objectives[0]
        for objective in objectives:
            if objective.pop("target", None) is not None:
                self.notes.append(f"The target of {objective['metric']} cannot end a search for a Pareto front.")
        return objectives

    def _convert_metric(self, metric: dict[str, Any]) -> dict[str, Any]:
        if not metric.get("name"):
            self.notes.append("The sweep names no metric. Set objective.metric and objective.goal; `loss` stands in.")
        for key in metric.keys() - {"name", "goal", "target"}:
            self._record_dropped_key(f"metric.{key}")
        objective = {"metric": metric.get("name") or "loss", "goal": str(metric.get("goal", "minimize")).lower()}
        if "target" in metric:
            objective["target"] = metric["target"]
        return objective

    def _render_budget(self, engine_name: str) -> list[str]:
        if "run_cap" in self._data:
            return [f"training: {{max_trials: {parse_number(self._read_section('run_cap', 0))}}}"]
        if engine_name == "grid":
            return []
        self.notes.append(f"The sweep has no `run_cap`, so training.max_trials is {_DEFAULT_MAX_TRIALS}.")
        return [f"training: {{max_trials: {_DEFAULT_MAX_TRIALS}}}"]

    def _render_early_stopping(self) -> list[str]:
        """Convert W&B's Hyperband to ASHA. Its rungs are `max_iter` divided by `eta` up to `s` times, while at least 1.

        Only without `max_iter` does W&B start at `min_iter`.
        """
        hyperband = self._read_section("early_terminate", {})
        if not hyperband:
            return []
        if len(self._data.get("metrics", ())) > 1:
            self.notes.append("`early_terminate` is left out, as it does not apply to several objectives.")
            return []
        eta = parse_number(hyperband.get("eta", 3))
        first_rung = hyperband.get("min_iter", 1)
        if "max_iter" in hyperband:
            first_rung = parse_number(hyperband["max_iter"])
            for _ in range(int(parse_number(hyperband.get("s", 1)))):
                if eta <= 1 or first_rung / eta < 1:
                    break
                first_rung /= eta
        if "strict" in hyperband:
            self._record_dropped_key("early_terminate.strict")
        min_steps = max(1, int(parse_number(first_rung)))
        return [f"early_stopping: {{min_steps: {min_steps}, reduction_factor: {max(2, round(eta))}}}"]

    def _convert_command(self) -> list[str]:
        arguments = [str(argument) for argument in self._read_section("command", _DEFAULT_COMMAND)]
        if "program" not in self._data and any("${program}" in argument for argument in arguments):
            self.notes.append("The sweep names no `program`. Put your script in trial.command; train.py stands in.")
        if "${args_no_boolean_flags}" in arguments:
            self._convert_booleans_to_flags()
        is_nested = any("parameters" in spec for spec in self._get_parameter_specs().values())
        if is_nested and not {"${args_json}", "${args_json_file}"}.isdisjoint(arguments):
            self.notes.append("In the JSON, nested parameters have dotted names, whereas W&B nests them.")
        return [expanded for argument in arguments for expanded in self._expand_macros(argument)]

    def _convert_booleans_to_flags(self) -> None:
        """Pass each boolean as `--name` or nothing. Only a parameter can have a `flag`, so constants become ones."""
        for name, value in self._constants.items():
            if isinstance(value, bool):
                self._search_space[name] = {"values": [value]}
        self._constants = {name: value for name, value in self._constants.items() if name not in self._search_space}
        for name, declaration in self._search_space.items():
            if "values" in declaration and all(isinstance(value, bool) for value in declaration["values"]):
                declaration["flag"] = {"true": f"--{name}"}

    def _expand_macros(self, argument: str) -> Iterator[str]:
        """Yield the arguments of `trial.command` that replace one `argument` of the sweep's command."""
        if argument in _AGENT_ARGUMENT_FORMATS and self._has_python_literals():
            yield from self._expand_as_agent(_AGENT_ARGUMENT_FORMATS[argument])
        elif argument in _PER_PARAMETER_EXPANSIONS:
            for name in self._search_space | self._constants:
                for template in _PER_PARAMETER_EXPANSIONS[argument]:
                    yield template.replace("NAME", name)
        elif argument in _MACRO_EXPANSIONS:
            yield from _MACRO_EXPANSIONS[argument]
        else:
            argument = argument.replace("${program}", str(self._data.get("program", "train.py")))
            yield escape_braces(re.sub(r"\$\{envvar:(\w+)\}", self._replace_envvar_macro, argument))

    def _has_python_literals(self) -> bool:
        """Return whether any value is None, a list or a mapping, which the agent writes as Python does."""
        values = [value for declaration in self._search_space.values() for value in declaration.get("values", ())]
        has_literals = any(isinstance(value, NoneType | list | dict) for value in (*values, *self._constants.values()))
        return has_literals or any("parameters" in spec for spec in self._get_parameter_specs().values())

    def _get_parameter_specs(self) -> dict[str, dict[str, Any]]:
        return {str(key): spec for key, spec in self._data["parameters"].items() if isinstance(spec, dict)}

    def _expand_as_agent(self, argument_formats: list[str]) -> Iterator[str]:
        """Yield `argument_formats` for each top-level parameter, with a nested one as a single dictionary."""
        for name, spec in self._get_parameter_specs().items():
            if "flag" in self._search_space.get(name, {}):
                yield f"{{{name}}}"
                continue
            value = _format_nested_template(name, spec) if "parameters" in spec else f"{{{name}!s}}"
            for argument_format in argument_formats:
                yield value.join(part.replace("NAME", name) for part in argument_format.split("VALUE"))

    def _replace_envvar_macro(self, match: re.Match[str]) -> str:
        reference = "${" + match[1] + "}"
        self.notes.append(f"Commands run without a shell. Replace {reference} in trial.command with its value.")
        return reference
