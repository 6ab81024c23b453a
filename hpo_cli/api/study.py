"""`hpo_cli.Study`: an ask-and-tell interface for trials that are launched elsewhere."""

import copy
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsFloat

from hpo_cli.api.arguments import ManifestArgument, PathArgument, check_manifest_type, emit_warning, format_assignments
from hpo_cli.core.errors import UsageError
from hpo_cli.core.trial import Trial
from hpo_cli.manifest.diagnostics import SourceMap
from hpo_cli.manifest.loading import LoadedManifest, load_manifest_data, load_manifest_file, read_yaml_file
from hpo_cli.manifest.schema import EXTERNAL_REFERENCE
from hpo_cli.report.result import Result, summarize_run
from hpo_cli.report.summary_text import get_running_trials
from hpo_cli.running.external_run import ExternalRun, open_external_run, read_external_run
from hpo_cli.running.launch import check_run_dir_option
from hpo_cli.running.sources import find_base
from hpo_cli.store.run_dir import RunDirectory

_TRIAL_ASSIGNMENT = f"trial.function={EXTERNAL_REFERENCE}"


@dataclass(frozen=True)
class PendingTrial:
    """A configuration that awaits its result. The fields are public."""

    trial: int
    """The trial's number."""
    params: dict[str, Any]
    seed: int


class Study:
    """A search whose caller runs the trials. Each call is durable when it returns, and there is nothing to close.

    Several threads, processes or machines may use the same run directory at once.

    Args:
        manifest: A manifest with no `trial`, as a path or a dict; or the run directory of an existing study.
        run_dir: The run directory, which is reopened if it exists. The default is a new one under `runs/`.
        overrides: Manifest values by dotted key, as for `--set`.

    Raises:
        UsageError: The manifest is invalid, or has a change that the existing study does not allow.
    """

    def __init__(
        self,
        manifest: ManifestArgument,
        run_dir: PathArgument | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        check_manifest_type(manifest)
        assignments = format_assignments(overrides)
        run_directory = RunDirectory(run_dir) if run_dir else None
        if isinstance(manifest, Mapping) or not Path(manifest).is_dir():
            loaded = _load_manifest(manifest, assignments)
        else:
            check_run_dir_option(Path(manifest), Path(run_dir) if run_dir else None)
            saved_run = read_external_run(RunDirectory(manifest))
            if not assignments:  # A job that only tells its result needs none of the manifest's files.
                self._external_run = ExternalRun(saved_run)
                return
            run_directory = saved_run.directory
            loaded = load_manifest_data(saved_run.manifest.to_dict(), find_base(saved_run), assignments)
        for message in loaded.warnings:
            emit_warning(message)
        self._external_run = open_external_run(loaded, run_directory)

    def ask(self) -> PendingTrial | None:
        """Return a new trial, which differs from the pending ones, or None once the budget is spent."""
        trial = self._external_run.start_trial()
        return _describe_trial(trial) if trial else None

    def tell(
        self, trial: int | PendingTrial, value: SupportsFloat | Mapping[str, Any] | None, *, error: str | None = None
    ) -> None:
        """Record the result of the pending `trial`, given by its number or as `ask` returned it.

        Args:
            value: The objective's value, a mapping of metrics, or None for a failure. NaN is a failure too.
            error: Why the trial failed, for the report.

        Raises:
            UsageError: The trial is not pending, or `value` lacks a metric. Nothing is recorded.
        """
        try:
            trial_number = trial.trial if isinstance(trial, PendingTrial) else operator.index(trial)
        except TypeError:
            raise UsageError(f"trial must be a trial's number, not {trial!r}") from None
        if error is not None and value is not None:
            raise UsageError("a trial with an error has no value; pass None as the value")
        self._external_run.end_trial(trial_number, value, None if error is None else str(error))

    @property
    def pending(self) -> list[PendingTrial]:
        """The trials that any process has asked for and none has told, oldest first."""
        with self._external_run.read_current_run() as run:
            return list(map(_describe_trial, get_running_trials(run)))

    @property
    def result(self) -> Result:
        """The current result, as `hpo_cli.load` returns it."""
        return summarize_run(self._external_run.run.directory.read_run())

    def __iter__(self) -> Iterator[PendingTrial]:
        """Ask for one trial after another, until the budget is spent."""
        return iter(self.ask, None)

    def __reduce__(self) -> tuple[type[Study], tuple[str]]:
        return Study, (str(self._external_run.run.directory.path),)

    def __repr__(self) -> str:
        return f"Study({self._external_run.run.directory.display_path!r})"


def _load_manifest(manifest: ManifestArgument, assignments: list[str]) -> LoadedManifest:
    """Load `manifest`, a dict or a file, with the `trial` section that marks a study."""
    if isinstance(manifest, Mapping):
        data, source_map = manifest, SourceMap("manifest")
    else:
        data, source_map, _ = read_yaml_file(Path(manifest))
    if data.get("trial"):
        raise UsageError(f"{source_map.name}: trial: a Study launches no trials; remove this, or use hpo_cli.run")
    assignments = [*assignments, _TRIAL_ASSIGNMENT]
    if isinstance(manifest, Mapping):
        return load_manifest_data(manifest, Path.cwd(), assignments)
    return load_manifest_file(Path(manifest), assignments)


def _describe_trial(trial: Trial) -> PendingTrial:
    return PendingTrial(trial.number, copy.deepcopy(trial.params), trial.seed)
