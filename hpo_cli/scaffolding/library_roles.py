"""Identifies options by the values that a script passes to its libraries, whatever the script calls them."""

from collections.abc import Sequence
from dataclasses import replace

from hpo_cli.scaffolding.default_ranges import is_learning_rate
from hpo_cli.scaffolding.option_discovery import TraceRecord, parse_records
from hpo_cli.scaffolding.options import Channel, ScriptOption, are_values_equal


def assign_roles(options: Sequence[ScriptOption], trace: Sequence[TraceRecord]) -> list[ScriptOption]:
    """Return `options` with what the estimators and optimizers in `trace` show about them."""
    parameters = [fields for _, record in parse_records(trace, "estimator") for fields in record["options"]]
    options = list(options)
    for index, option in enumerate(options):
        # As `--logreg-c 0.5` sets `LogisticRegression(C=0.5)`.
        matches = [
            fields
            for fields in parameters
            if f"_{option.normalized_name}".endswith(f"_{fields['name'].lower()}")
            and are_values_equal(option.default, fields["value"])
        ]
        if matches:
            fields = max(matches, key=lambda fields: len(fields["name"]))
            choices = option.choices or (tuple(fields["choices"]) if option.default in fields["choices"] else ())
            options[index] = replace(option, role=fields["name"].lower(), choices=choices)
    rates = {fields["lr"] for _, fields in parse_records(trace, "optimizer")}
    return _assign_learning_rate(options, rates.pop()) if len(rates) == 1 else options


def _assign_learning_rate(options: list[ScriptOption], rate: float) -> list[ScriptOption]:
    """Return `options`, of which the one that gave the optimizer its `rate` is a learning rate with that default."""
    if not any(map(is_learning_rate, options)):
        matches = [option for option in options if isinstance(option.default, float) and option.default == rate]
        if len({option.normalized_name for option in matches}) == 1:
            return [replace(option, role="lr") if option in matches else option for option in options]
    if any(option.default is not None for option in filter(is_learning_rate, options)):
        return options
    # A script that derives an unset learning rate shows the result to its optimizer.
    return [replace(option, default=rate) if is_passable_learning_rate(option) else option for option in options]


def is_passable_learning_rate(option: ScriptOption) -> bool:
    """Return whether `option` is a learning rate that the command line or the environment sets."""
    return option.channel in (Channel.ARGUMENT, Channel.ENVIRONMENT) and is_learning_rate(option)
