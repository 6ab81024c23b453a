"""The manifest's JSON Schema, extended with the short forms that the pydantic validators accept."""

import json
from typing import Any

from hpo_cli.manifest.schema import SHORT_FORMS, Manifest

# YAML 1.2 has no underscores in numbers, so a strict editor parses 6_000_000 as a string.
_GROUPED_DIGITS_PATTERN = r"^[-+]?[0-9.]+(_[0-9.]+)+([eE][-+]?[0-9]+)?$"


def render_json_schema() -> str:
    """Return the contents of `hpo.schema.json`."""
    schema = Manifest.model_json_schema()
    definitions = schema["$defs"]
    root_properties = schema["properties"]
    parameter_properties = definitions["ParameterConfig"]["properties"]
    trial_properties = definitions["TrialConfig"]["properties"]

    _add_short_forms(root_properties, definitions)
    _add_short_forms(parameter_properties, definitions)
    for key in ("constraints", "warm_start"):
        root_properties[key] = {"type": ["string", "array"]}
    root_properties["tournament_selection"] = root_properties["selection_strategy"]
    parameter_properties["when"] = {"type": "object"}
    for key in ("command", "first_args", "resume_args"):
        trial_properties[key] = {"type": ["string", "array"]}
    trial_properties["env"]["additionalProperties"] = {"type": ["string", "number", "boolean"]}

    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
    return json.dumps(_adjust_for_editors(schema), indent=2) + "\n"


def _add_short_forms(properties: dict[str, Any], definitions: dict[str, Any]) -> None:
    """Make each section in `properties` that has a short form accept that string too."""
    for section in properties.keys() & SHORT_FORMS.keys():
        alternatives = properties[section].get("anyOf") or [properties[section]]
        model_name = alternatives[0]["$ref"].rpartition("/")[2]
        short_form = definitions[model_name]["properties"][SHORT_FORMS[section]]
        properties[section] = {"anyOf": [*alternatives, short_form]}


def _adjust_for_editors(node: Any) -> Any:
    """Copy the schema `node` without pydantic's titles, and accept grouped digits for every number."""
    if isinstance(node, list):
        return [_adjust_for_editors(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _adjust_for_editors(value) for key, value in node.items() if key != "title"}
    if node.get("type") in ("integer", "number"):
        node |= {"type": [node["type"], "string"], "pattern": _GROUPED_DIGITS_PATTERN}
    return node
