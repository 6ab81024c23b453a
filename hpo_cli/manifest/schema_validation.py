"""Validates a manifest's data against the schema, and translates pydantic's errors into diagnostics."""

from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hpo_cli.manifest import foreign_key_hints
from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath, find_closest_match, suggest_choice
from hpo_cli.manifest.schema import Manifest
from hpo_cli.manifest.size_limits import MAX_WORKERS
from hpo_cli.manifest.value_types import format_for_error

_MAX_TRANSLATED_ERRORS = 1000
_COMMAND_LINE_MESSAGE = "must be one line of text or a list of arguments; in a list, quote arguments like '{args}'"
# Pydantic reports one error for each member of a union type. These messages replace them all.
_UNION_MESSAGES: dict[KeyPath, str] = {
    ("resources", "workers"): f"must be `auto` or an integer from 1 to {MAX_WORKERS}",
    ("resources", "gpus_per_trial"): "must be `auto`, an integer, a fraction below 1, or 0",
    ("trial", "command"): _COMMAND_LINE_MESSAGE,
    ("trial", "first_args"): _COMMAND_LINE_MESSAGE,
    ("trial", "resume_args"): _COMMAND_LINE_MESSAGE,
}
_EXPECTATION_BY_ERROR_TYPE = {
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "string_type": "text",
    "list_type": "a list such as [a, b]",
    "dict_type": "a mapping of names to values",
    "greater_than": "greater than {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "less than {lt:g}",
    "less_than_equal": "at most {le:,}",
}


def validate_schema(data: dict[Any, Any]) -> tuple[Manifest, list[Diagnostic], list[KeyPath]]:
    """Remove invalid keys from `data` until it validates, so that the rules can still check the remainder.

    Returns:
        The manifest built from the remainder, the schema errors, and the paths of the removed keys.
    """
    diagnostics: list[Diagnostic] = []
    invalid_paths: list[KeyPath] = []
    while True:
        try:
            return Manifest.model_validate(data), diagnostics, invalid_paths
        except ValidationError as validation_error:
            errors = validation_error.errors(include_url=False)
        for error in errors:
            if error["loc"][:1] == ("objective",):
                error["loc"] = error["loc"][:1] + error["loc"][2:]  # Drop the discriminated union's tag.
        diagnostics += map(_translate_error, errors[:_MAX_TRANSLATED_ERRORS])
        removed_paths = [_remove_key(data, error["loc"]) for error in errors]
        if set(removed_paths) <= set(invalid_paths):
            # No progress: a validator renamed the keys, as in a `flag`. Remove their parents instead.
            removed_paths = [_remove_key(data, path[:-1] or path) for path in removed_paths]
        invalid_paths += removed_paths


def _translate_error(error: ErrorDetails) -> Diagnostic:
    path = error["loc"]
    value = error["input"]
    if path[:2] in _UNION_MESSAGES:
        return Diagnostic(path[:2], _UNION_MESSAGES[path[:2]])
    if path[0] == "search_space" and path[2:3] == ("log",):
        return Diagnostic(path[:3], f"must be true, false or reverse, not {format_for_error(value)}")
    if error["type"] in ("extra_forbidden", "invalid_key"):
        path = (*path[:-1], str(path[-1]))
        return Diagnostic(path, f"unknown key; {_suggest_key_fix(path, value)}")
    return Diagnostic(path, _describe_invalid_value(error))


def _describe_invalid_value(error: ErrorDetails) -> str:
    path = error["loc"]
    value = error["input"]
    context = error.get("ctx", {})
    match error["type"]:
        case "value_error":
            return str(context["error"])
        case "literal_error":
            choices = [choice.strip("'") for choice in context["expected"].replace(" or ", ", ").split(", ")]
            hint = None if find_closest_match(value, choices) else foreign_key_hints.get_value_hint(path, value)
            return f"{format_for_error(value)} is not known; {hint or suggest_choice(value, choices)}"
        case "model_type" if path[0] == "search_space" and len(path) == 2:
            if isinstance(value, list):
                example = "`{values: [...]}` or `{min: ..., max: ...}`"
            else:
                example = f"`{foreign_key_hints.get_distribution_example(value)}`"
            return f"must be a mapping such as {example}; a constant goes under trial.args"
        case "model_type":
            keys = ", ".join(_get_allowed_keys(path))
            return f"must be a mapping with keys from {keys}; not {format_for_error(value)}"
        case "too_short" | "string_too_short":
            return "must not be empty"
        case "too_long" | "string_too_long":
            return f"is too long; the limit is {context['max_length']:,}"
        case error_type if error_type in _EXPECTATION_BY_ERROR_TYPE:
            expectation = _EXPECTATION_BY_ERROR_TYPE[error_type].format(**context)
            return f"must be {expectation}, not {format_for_error(value)}"
    return error["msg"]


def _suggest_key_fix(path: KeyPath, value: Any) -> str:
    """Return the most likely fix for the unknown key at `path`, which holds `value`."""
    key = str(path[-1])
    if ":" in key or "=" in key:
        return "write `key: value`, with a space after the colon"
    if hint := foreign_key_hints.get_key_hint(path, value):
        return hint
    allowed_keys = _get_allowed_keys(path[:-1])
    if path[0] == "search_space":
        if len(path) == 3 and isinstance(value, dict) and not find_closest_match(key, allowed_keys):
            return f"parameters do not nest; name this one `{path[1]}.{key}`"
    elif key in Manifest.model_fields:
        return "it belongs at the top level; check the indentation"
    else:
        for section in Manifest.model_fields:
            if section != "search_space" and key in _get_allowed_keys((section,)):
                return f"it belongs under `{section}`"
    return suggest_choice(key, allowed_keys)


def _get_allowed_keys(path: KeyPath) -> list[str]:
    """Return the keys that the schema allows in the mapping at `path`."""
    # Parameter names and list indices are not fields of a model.
    if path[:1] == ("search_space",):
        field_names = path[:1] + path[2:]
    else:
        field_names = tuple(key for key in path if isinstance(key, str))
    model: type[BaseModel] = Manifest
    for field_name in field_names:
        field = model.model_fields.get(str(field_name))
        nested_model = _find_model_type(field.annotation) if field else None
        if nested_model is None:
            return []
        model = nested_model
    return list(model.model_fields)


def _find_model_type(annotation: Any) -> type[BaseModel] | None:
    """Return the first pydantic model in the type `annotation`, searching its arguments depth-first."""
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_model_type, get_args(annotation))), None)


def _remove_key(data: dict[Any, Any], path: KeyPath) -> KeyPath:
    """Delete the innermost mapping key on `path` from `data`, and return that key's path."""
    parent = data
    depth = 0
    while depth + 1 < len(path) and isinstance(parent.get(path[depth]), dict):
        parent = parent[path[depth]]
        depth += 1
    parent.pop(path[depth], None)
    # Pydantic's path holds only a description of a non-string key, so such keys are removed by type.
    for key in [key for key in parent if not isinstance(key, str)]:
        del parent[key]
    return path[: depth + 1]
