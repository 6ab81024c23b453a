"""Build the tables of a comparison between runs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpo_cli.core.formatting import format_duration, format_number, format_value, sanitize_text
from hpo_cli.core.secrets import mask_value
from hpo_cli.report.abbreviation import abbreviate_names
from hpo_cli.report.comparison.best_so_far import RESOURCES, Curve, format_budget, get_best_within_budget
from hpo_cli.report.result import Result
from hpo_cli.store.run_dir import Run

type Table = list[list[str]]
"""A header row, followed by the data rows."""

_CELL_WIDTH = 48


def build_results_table(
    runs: Sequence[Run], results: Sequence[Result], curves: Sequence[Curve], common_budget: Mapping[str, float]
) -> Table:
    """Tabulate each run's consumption, its selected trial's values, and its best values within `common_budget`."""
    confirmed_means = [result.best.confirm.mean if result.best and result.best.confirm else None for result in results]
    has_confirmed_mean = any(mean is not None for mean in confirmed_means)
    header = ["run", "engine", "status", "trials", "steps", "time"]
    if has_confirmed_mean:
        header.append("fresh mean")
    header.append("winner")
    header += [f"by {format_budget(resource, common_budget[resource])}" for resource in RESOURCES]

    table = [header]
    for run, result, curve, confirmed_mean in zip(runs, results, curves, confirmed_means, strict=True):
        row = [sanitize_text(run.directory.display_path), result.engine, result.status]
        row += [f"{len(curve):,}", f"{result.steps:,}", format_duration(result.seconds)]
        if has_confirmed_mean:
            row.append(format_number(confirmed_mean))
        row.append(_format_objective_values(result.best.values if result.best else []))
        for resource in RESOURCES:
            row.append(_format_objective_values(get_best_within_budget(curve, resource, common_budget[resource])))
        table.append(row)
    return table


def compare_winner_params(runs: Sequence[Run], results: Sequence[Result]) -> Table:
    """Tabulate the parameters that differ between the selected trials of `runs`."""
    configs = [result.best.params if result.best else {} for result in results]
    return _build_difference_table("parameter", runs, configs)


def compare_manifests(runs: Sequence[Run]) -> Table:
    """Tabulate the manifest keys and the source files that differ between `runs`.

    Defaults are filled in, so a key that one run sets explicitly to its default is not a difference.
    """
    common_parameters = set.intersection(*(set(run.manifest.search_space) for run in runs))
    common_files = set.intersection(*(set(run.history.source_digests) for run in runs))
    explicit_keys = {key for run in runs for key, _ in _flatten_mapping(run.manifest.to_dict())}
    entries_by_run = []
    for run in runs:
        manifest_data = run.manifest.model_dump(warnings=False)
        manifest_data["search_space"] = {
            name: definition for name, definition in manifest_data["search_space"].items() if name in common_parameters
        }
        entries = {key: value for key, value in _flatten_mapping(manifest_data) if key in explicit_keys}
        for name in run.manifest.search_space:
            if name not in common_parameters:
                entries[f"search_space.{name}"] = "searched"
        for path in sorted(common_files):
            entries[f"the file {path}"] = f"version {run.history.source_digests[path][:6]}"
        entries_by_run.append(entries)
    return _build_difference_table("key", runs, entries_by_run)


def _format_objective_values(values: Sequence[float]) -> str:
    return " / ".join(map(format_number, values)) or "-"


def _flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of `mapping` that is not None."""
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from _flatten_mapping(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def _build_difference_table(key_header: str, runs: Sequence[Run], mappings: Sequence[Mapping[str, Any]]) -> Table:
    """Tabulate the keys that are not equal in all `mappings`, of which there is one for each of `runs`."""
    table = [[key_header, *(sanitize_text(run.directory.display_path) for run in runs)]]
    for key in dict.fromkeys(key for mapping in mappings for key in mapping):
        if any(key not in mapping or mapping[key] != mappings[0].get(key) for mapping in mappings):
            cells = [_format_cell(mask_value(key, mapping[key])) if key in mapping else "-" for mapping in mappings]
            table.append([sanitize_text(key), *abbreviate_names(cells, _CELL_WIDTH)])
    return table


def _format_cell(value: Any) -> str:
    return format_number(value, 6) if isinstance(value, float) else format_value(value)
