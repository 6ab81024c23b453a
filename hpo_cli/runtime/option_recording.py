"""Records a script's command-line options for `hpo init`, by patching the library that parses them."""

from __future__ import annotations

import dataclasses
import enum
import sys

from .import_hooks import call_after_import
from .observers import observe_calls
from .option_records import build_option, is_dataclass_instance, iter_nested_options, record_options

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any

    from .option_records import Option

_MAX_CHOICES = 100
_LAUNCHER_DESTINATIONS = {"training_script", "user_script"}
"""The positional argument of torchrun, `accelerate launch` and DeepSpeed, whose own options are not the script's."""
_OVERRIDE_DESTINATIONS = ("opts", "options", "overrides", "override", "set", "set_cfgs", "cfg_options", "dotlist")
_FLAG_LIBRARIES = ("absl", "tensorflow", "jax", "chex", "orbax", "tensorboard", "grain")


def install_parser_patches() -> None:
    """Patch each parser library once it is imported."""
    call_after_import("argparse", _patch_argparse)
    call_after_import("click.core", _patch_click)
    call_after_import("typer._click.core", _patch_click)
    call_after_import("tyro", _patch_tyro)
    call_after_import("absl.flags._flagvalues", _patch_absl)
    call_after_import("fire.core", _patch_fire)
    call_after_import("jsonargparse", _patch_jsonargparse)


def _choose_option_name(aliases: Sequence[str]) -> str:
    """Return the first of `aliases`, preferring a long option that is not a `--no...` negation."""
    return max(aliases, key=lambda name: (name.startswith("--"), len(name) > 2, not name.startswith("--no")))


def _patch_argparse(argparse: Any) -> None:
    def observe_parse(result: Any, parser: Any, args: Sequence[str] | None = None, namespace: Any = None) -> None:
        actions = parser._actions
        is_wrapped = type(parser).__module__.startswith(("tyro", "absl")) or hasattr(parser, "parse_object")
        if is_wrapped or any(action.dest in _LAUNCHER_DESTINATIONS for action in actions):
            return
        fields: dict[str, Any] = {}
        for action in actions:
            is_override_list = action.dest in _OVERRIDE_DESTINATIONS and action.nargs in ("*", "+", argparse.REMAINDER)
            if is_override_list:
                fields["override_flag"] = action.option_strings[0] if action.option_strings else ""
            if is_override_list or action.nargs in (argparse.PARSER, argparse.REMAINDER):
                fields["leading_count"] = len(sys.argv[1:] if args is None else args)
        record_options("argparse", _iter_argparse_options(actions, vars(result[0])), **fields)

    observe_calls(argparse.ArgumentParser, "parse_known_args", observe_parse)


def _iter_argparse_options(actions: list[Any], values: dict[str, Any]) -> Iterator[Option]:
    flags_by_destination: dict[str, dict[bool, Any]] = {}
    for action in actions:
        if action.dest not in values or action.type is bool:  # `type=bool` reads `False` as true.
            continue
        value = values[action.dest]
        aliases = list(action.option_strings)
        if not aliases:
            yield build_option(action.dest, value, positional=True)
        elif type(action).__name__ == "BooleanOptionalAction":
            name = _choose_option_name(aliases)
            yield build_option(name, value, aliases=aliases, on=name, off=aliases[-1])
        elif action.nargs == 0:
            if isinstance(action.const, bool):
                flags_by_destination.setdefault(action.dest, {})[action.const] = action
        else:
            if action.type is float and isinstance(value, int):
                value = float(value)
            choices = [choice for choice, _ in zip(action.choices or (), range(_MAX_CHOICES))]
            is_many = action.nargs not in (None, "?")
            yield build_option(_choose_option_name(aliases), value, aliases=aliases, choices=choices, many=is_many)
    for destination, flags in flags_by_destination.items():
        action = flags.get(True) or flags[False]
        name = _choose_option_name(action.option_strings)
        aliases = [alias for flag in flags.values() for alias in flag.option_strings]
        false_flag = _choose_option_name(flags[False].option_strings) if len(flags) > 1 else ""
        yield build_option(name, values[destination] == action.const, aliases=aliases, on=name, off=false_flag)


def _patch_click(click_core: Any) -> None:
    original_make_context = click_core.Command.make_context

    def describe_option(option: Any, value: Any) -> Option:
        if not option.opts[0].startswith("-"):
            return build_option(option.name, value, positional=True)
        name = _choose_option_name(option.opts)
        aliases = [*option.opts, *option.secondary_opts]
        if getattr(option, "is_flag", False):
            negation = option.secondary_opts[0] if option.secondary_opts else ""
            return build_option(name, value is True, aliases=aliases, on=name, off=negation)
        choices = list(getattr(getattr(option, "type", None), "choices", ()))  # Typer's options have no `type`.
        return build_option(name, value, aliases=aliases, choices=choices, many=option.nargs != 1)

    def make_context(self: Any, info_name: str, args: list[str], *other_args: Any, **kwargs: Any) -> Any:
        fields = {"leading_count": len(args)} if hasattr(self, "commands") else {}  # Parsing consumes `args`.
        context = original_make_context(self, info_name, args, *other_args, **kwargs)
        values = context.params
        options = (describe_option(option, values[option.name]) for option in self.params if option.name in values)
        record_options("click", options, **fields)
        return context

    click_core.Command.make_context = make_context


def _patch_tyro(tyro: Any) -> None:
    original_cli = tyro.cli

    def run_cli(target: Any, *args: Any, **kwargs: Any) -> Any:
        if type(target).__name__ == "function":  # tyro calls it, so its parsed arguments are never returned.
            record_options("tyro", _iter_tyro_options(target, "--"), is_unparsed=True)
        result = original_cli(target, *args, **kwargs)
        config = result[0] if isinstance(result, tuple) and result else result
        if is_dataclass_instance(config):
            record_options("tyro", _iter_tyro_options(config, "--"))
        return result

    tyro.cli = run_cli
    call_after_import(
        "tyro.extras", lambda extras: observe_calls(extras, "overridable_config_cli", _record_tyro_result)
    )


def _record_tyro_result(config: Any, *args: Any, **kwargs: Any) -> None:
    record_options("tyro", _iter_tyro_options(config, "--"))


def _iter_tyro_options(target: Any, prefix: str) -> Iterator[Option]:
    """Yield the options of `target` (a function, a class or a dataclass instance), with `prefix` before each name."""
    import inspect

    is_instance = is_dataclass_instance(target)
    default_factories = {}
    if dataclasses.is_dataclass(target):
        default_factories = {field.name: field.default_factory for field in dataclasses.fields(target)}
    function = type(target) if is_instance else target
    annotations = _get_annotations(function)
    for parameter in inspect.signature(function).parameters.values():
        name = parameter.name.replace("_", "-")
        option_name = prefix + name
        annotation = annotations.get(parameter.name, parameter.annotation)
        default_factory = default_factories.get(parameter.name)
        if is_instance:
            value = getattr(target, parameter.name)
        else:
            value = default_factory() if callable(default_factory) else parameter.default

        nested_target = annotation if value is parameter.empty else value
        if dataclasses.is_dataclass(nested_target):
            yield from _iter_tyro_options(nested_target, f"{option_name}.")
        elif isinstance(value, bool):
            yield build_option(option_name, value, on=option_name, off=f"{prefix}no-{name}")
        elif isinstance(value, enum.Enum):
            yield build_option(option_name, value.name, choices=list(type(value).__members__))
        else:
            value = None if value is parameter.empty else value
            is_many = isinstance(value, (list, tuple))
            yield build_option(option_name, value, choices=_get_literal_choices(annotation), many=is_many)


def _get_annotations(function: Any) -> dict[str, Any]:
    import typing

    try:
        return typing.get_type_hints(function)
    except Exception:  # An annotation is an arbitrary expression, and may name something that is not imported.
        return {}


def _get_literal_choices(annotation: Any) -> list[Any]:
    is_literal = str(getattr(annotation, "__origin__", "")).endswith(".Literal")
    return list(annotation.__args__) if is_literal else []


def _patch_absl(flag_values: Any) -> None:
    def iter_options(flags: Any) -> Iterator[Option]:
        for module_name, module_flags in flags.flags_by_module_dict().items():
            for flag in () if module_name.partition(".")[0] in _FLAG_LIBRARIES else module_flags:
                name = f"--{flag.name}"
                if hasattr(flag.value, "to_dict"):  # A ConfigDict of ml_collections.
                    yield from iter_nested_options(flag.value.to_dict(), f"{name}.")
                elif flag.boolean:
                    yield build_option(name, flag.value, on=name, off=f"--no{flag.name}")
                else:
                    aliases = [f"-{flag.name}", f"-{flag.short_name or flag.name}"]
                    choices = list(getattr(flag.parser, "enum_values", None) or ())
                    yield build_option(name, flag.value, aliases=aliases, choices=choices)

    def observe_parse(result: Any, flags: Any, *args: Any, **kwargs: Any) -> None:
        record_options("absl", iter_options(flags))

    observe_calls(flag_values.FlagValues, "__call__", observe_parse)


def _patch_fire(fire_core: Any) -> None:
    original_make_parser = fire_core._MakeParseFn

    def iter_options(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Option]:
        import inspect

        signature = inspect.signature(function)
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        arguments = signature.bind_partial(*args, **kwargs)
        arguments.apply_defaults()
        for name, value in {**arguments.arguments, **kwargs}.items():
            yield build_option(f"--{name}", value, passed=value is not defaults.get(name))

    def make_parser(function: Any, *args: Any, **kwargs: Any) -> Any:
        parse_arguments = original_make_parser(function, *args, **kwargs)

        def parse_and_record(arguments: list[str]) -> Any:
            result = parse_arguments(arguments)
            record_options("fire", iter_options(function, *result[0]))
            return result

        return parse_and_record

    fire_core._MakeParseFn = make_parser


def _patch_jsonargparse(jsonargparse: Any) -> None:
    def observe_parse(namespace: Any, parser: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("_skip_validation") or kwargs.get("_skip_check"):  # An internal call for a part of the options.
            return
        config = namespace.as_dict()
        while isinstance(config.get(str(config.get("subcommand"))), dict):
            config = config[config["subcommand"]]
        record_options("jsonargparse", iter_nested_options(config, "--"))

    observe_calls(jsonargparse.ArgumentParser, "parse_args", observe_parse)
