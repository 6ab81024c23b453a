"""Launches a new or resumed run: locks its directory, records the launch, and starts the runner."""

import os
import shlex
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from hpo_cli.backends.base import BackendConfig
from hpo_cli.backends.registry import open_backend
from hpo_cli.backends.slots import SlotAllocation
from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.errors import UsageError
from hpo_cli.core.events import Event, RunEnded, RunLaunched, TrialSuggested
from hpo_cli.core.formatting import format_count, format_yaml_lines, sanitize_text
from hpo_cli.core.history import History
from hpo_cli.core.secrets import mask_secrets
from hpo_cli.engines.factory import create_engines, resolve_engine_name, resolve_engine_options
from hpo_cli.engines.finalists import select_best_trial
from hpo_cli.manifest.loading import LoadedManifest, load_manifest_data, load_manifest_file
from hpo_cli.manifest.schema import Manifest
from hpo_cli.running import trust
from hpo_cli.running.control_requests import ControlRequestHandler
from hpo_cli.running.jobs import build_spec, plan_workers, prepare_data
from hpo_cli.running.pickled_callable import PickledCallable, fingerprint_callable
from hpo_cli.running.recording import record_events
from hpo_cli.running.resume import resolve_resumed_manifest, select_reruns
from hpo_cli.running.runner import ProgressCallback, Runner
from hpo_cli.running.signals import handle_stop_signals
from hpo_cli.running.sources import find_base, fingerprint_named_files
from hpo_cli.running.warm_start_import import import_source_tasks
from hpo_cli.running.workspace_monitor import WorkspaceMonitor
from hpo_cli.store.journal import FORMAT_VERSION, JournalWriter, WriteError
from hpo_cli.store.run_dir import Run, RunDirectory, get_process_identity
from hpo_cli.tracking.registry import WorkspaceRegistry, open_workspace

DisplayFactory = Callable[[Run, SlotAllocation, Sequence[str]], AbstractContextManager[ProgressCallback]]
"""Opens the progress display for a run, given the run, its slots and the warnings to show first."""

ConfirmCallback = Callable[[str], bool]
"""Asks the user a yes-or-no question."""

_MAX_ERROR_CHARS = 500


def load_target(
    target: Path, run_dir: Path | None, overrides: Sequence[str], confirm: ConfirmCallback | None
) -> tuple[LoadedManifest, RunDirectory | None]:
    """Load the `target` of `hpo run`: a manifest file, or a run directory with its saved manifest.

    The returned run directory is None if a new one must be created.
    """
    if not target.is_dir():
        return load_manifest_file(target, overrides), RunDirectory(run_dir) if run_dir else None
    check_run_dir_option(target, run_dir)
    run = RunDirectory(target).read_run()
    return load_saved_manifest(run, overrides, confirm), run.directory


def check_run_dir_option(target: Path, run_dir: Path | None) -> None:
    """Raise UsageError if `run_dir` is given, and differs from the run directory `target`."""
    if run_dir and run_dir.resolve() != target.resolve():
        raise UsageError(f"{target} is a run directory, which continues in place; leave out --run-dir")


def load_saved_manifest(run: Run, overrides: Sequence[str], confirm: ConfirmCallback | None) -> LoadedManifest:
    """Validate the manifest saved in `run` again, since the files that it names may have been removed.

    An untrusted run needs the approval of `confirm`, which is None in a non-interactive session.
    """
    if run.manifest.trial.is_external:
        path = run.directory.display_path
        raise UsageError(f"{path} is a Study, so hpo cannot run its trials; open it with hpo_cli.Study({path!r})")
    if not trust.is_trusted(run):
        _confirm_untrusted_run(run, confirm)
    display_path = run.directory.display_path
    base_directory = find_base(run)
    file_name = run.history.launches[-1].manifest_location["file"]
    if not base_directory.is_dir():
        command = shlex.join(["hpo", "run", f"NEW_DIRECTORY/{file_name or 'hpo.yaml'}", "--run-dir", display_path])
        raise UsageError(
            f"{display_path}: its manifest's directory, {base_directory}, is gone; if it moved, say where: {command}"
        )
    loaded = load_manifest_data(run.manifest.to_dict(), base_directory, overrides, f"{display_path} (saved manifest)")
    return replace(loaded, file_name=file_name)


def _confirm_untrusted_run(run: Run, confirm: ConfirmCallback | None) -> None:
    """Show what `run` would execute, and raise UsageError unless `confirm` approves it."""
    trial_config = run.manifest.trial.model_dump(exclude_unset=True, exclude={"patterns", "timeout", "retries"})
    lines = [
        f"{run.directory.display_path} was started by someone else, or under another home directory. It would run:",
        *format_yaml_lines(trial_config),
        f"in {find_base(run)}",
    ]
    question = "\n  ".join(lines)
    if confirm is None:
        raise UsageError(f"{sanitize_text(question)}\nIf you trust that, add --yes (from Python, trust=True).")
    if not confirm(question):
        raise UsageError("nothing was run")


def launch_run(
    loaded: LoadedManifest,
    run_directory: RunDirectory | None,
    open_display: DisplayFactory,
    rerun_failed: bool = False,
    new_callable: PickledCallable | None = None,
) -> tuple[Run, int | None]:
    """Run `loaded` to its end. Return the run, and the number of the signal that interrupted it, if any.

    Args:
        run_directory: A new or existing run directory. If None, a numbered one is created.
        open_display: Opens the progress display.
        rerun_failed: Whether to run an existing run's failed trials again.
        new_callable: Replaces the pickled function or trainer in the run directory.
    """
    if rerun_failed and run_directory is None:
        raise UsageError("a new run has no failed trials to rerun; give the run's directory instead of the manifest")
    if loaded.manifest.trial.is_external:
        raise UsageError("trial.function: hpo cannot run the trials of a Study; name a function, or use hpo_cli.Study")
    callable_digests = fingerprint_callable(loaded.manifest, run_directory, new_callable)
    slots = plan_workers(loaded.manifest)
    prepare_data(loaded.manifest, loaded.base_directory)
    import_events = read_source_tasks(loaded, run_directory)
    run_directory = run_directory or RunDirectory.create_numbered(loaded.manifest.name)

    with ExitStack() as stack:
        journal = stack.enter_context(closing(run_directory.acquire_journal()))
        stop_request = stack.enter_context(handle_stop_signals())
        run, warnings = record_launch(loaded, run_directory, journal, slots, rerun_failed, callable_digests)
        stack.enter_context(_record_end_on_error(journal, run.history))
        if new_callable:
            new_callable.save(run_directory)
        run_directory.record_inherited_secrets()
        record_events(journal, run.history, import_events)

        workspace = stack.enter_context(open_workspace(str(run_directory.path), str(loaded.base_directory)))
        registry = stack.enter_context(closing(WorkspaceRegistry(workspace.directory)))
        spec = build_spec(run.manifest, loaded.base_directory, str(run_directory.path), workspace.directory)
        source_names = [name for name in run.history.launches[-1].source_digests if name not in callable_digests]
        source_paths = [str(loaded.base_directory / name) for name in source_names]
        shared_paths = [str(run_directory.header_path), spec.cwd, *source_paths]
        backend_config = BackendConfig(run.manifest.resources, slots, shared_paths, [journal.descriptor])
        # The backend opens before the engines are created, so workers start while the engines import libraries.
        backend = stack.enter_context(closing(open_backend(backend_config, run.manifest.space)))

        if slots.warning:
            warnings.append(slots.warning)
        on_progress = stack.enter_context(open_display(run, slots, [*loaded.warnings, *warnings]))
        request_handler = ControlRequestHandler(run, journal)
        if backend.is_in_process:
            stack.enter_context(request_handler.poll_in_background(stop_request))
        monitor = WorkspaceMonitor(run.history, spec, registry)
        runner = Runner(run, journal, backend, spec, stop_request, on_progress, monitor, request_handler)
        runner.run_phases(create_engines(run.manifest, run.history))
    return run, stop_request.signal_number if run.status == "interrupted" else None


def read_source_tasks(loaded: LoadedManifest, run_directory: RunDirectory | None) -> Sequence[Event]:
    """Return the events that import the `warm_start` sources of `loaded`, except those that `run_directory` has."""
    imported_names: Container[str] = ()
    if loaded.manifest.warm_start and run_directory and run_directory.is_run():
        imported_names = run_directory.read_run().history.source_task_results
    return import_source_tasks(loaded.manifest, loaded.base_directory, imported_names)


def record_launch(
    loaded: LoadedManifest,
    run_directory: RunDirectory,
    journal: JournalWriter,
    slots: SlotAllocation,
    rerun_failed: bool = False,
    callable_digests: Mapping[str, str] | None = None,
) -> tuple[Run, list[str]]:
    """Record the first or another launch in `run_directory`. Return the run and the warnings for the user.

    `callable_digests` is the result of `fingerprint_callable`.
    """
    if loaded.manifest.secrets:
        run_directory.restrict_permissions()
    saved_run = run_directory.read_run() if run_directory.is_run() else None
    manifest = resolve_resumed_manifest(saved_run, loaded) if saved_run else loaded.manifest
    launch_event = _build_launch_event(manifest, saved_run, loaded, run_directory, slots)
    launch_event.source_digests |= callable_digests or {}
    if saved_run:
        launch_event.rerun_failed = rerun_failed
        return _resume_run(saved_run, manifest, journal, launch_event)
    history = History(manifest.objectives)
    run_directory.write_header(journal, launch_event)
    history.apply(launch_event)
    return Run(run_directory, manifest, history), []


def _resume_run(
    saved_run: Run, manifest: Manifest, journal: JournalWriter, launch_event: RunLaunched
) -> tuple[Run, list[str]]:
    """Record `launch_event` in `saved_run`, with its reruns. Return the run and the warnings for the user."""
    history = saved_run.history
    reruns = select_reruns(saved_run, manifest, launch_event.rerun_failed)
    if saved_run.status == "finished" and (selected_trial := select_best_trial(saved_run.manifest, history)):
        launch_event.previous_winner = selected_trial.number

    events: list[Event] = [launch_event]
    for trial_id, trial in enumerate(reruns, len(history.trials_by_id)):
        events.append(TrialSuggested(**trial.suggest_rerun().get_suggestion_fields(), trial_id=trial_id))
    saved_run.directory.write_header(journal, history.launches[0])
    record_events(journal, history, events)

    warnings = []
    if reruns:
        warnings.append(f"{format_count(len(reruns), 'trial')} will run again, at no cost to the budget.")
    elif launch_event.rerun_failed:
        warnings.append("There is no failed trial to run again.")
    return Run(saved_run.directory, manifest, history), warnings


def _build_launch_event(
    manifest: Manifest,
    saved_run: Run | None,
    loaded: LoadedManifest,
    run_directory: RunDirectory,
    slots: SlotAllocation,
) -> RunLaunched:
    """Return the launch of `manifest`. A `saved_run` keeps its engine and that engine's options."""
    if saved_run:
        engine_name, sampler_options = saved_run.engine, saved_run.history.launches[0].sampler_options
    else:
        engine_name = resolve_engine_name(manifest)
        sampler_options = resolve_engine_options(engine_name, manifest)
    return RunLaunched(
        FORMAT_VERSION,
        manifest.to_dict(),
        engine_name,
        sampler_options,
        date=datetime.now(UTC).isoformat(timespec="milliseconds"),
        manifest_location={
            "relative": os.path.relpath(loaded.base_directory, run_directory.path),
            "absolute": str(loaded.base_directory),
            "file": loaded.file_name,
        },
        source_digests=fingerprint_named_files(manifest, loaded.base_directory),
        workers=slots.worker_count,
        threads=slots.thread_count,
        runner=get_process_identity(os.getpid()),
        signature=trust.sign_manifest(manifest.to_dict()),
    )


@contextmanager
def _record_end_on_error(journal: JournalWriter, history: History) -> Iterator[None]:
    """Append a `RunEnded` event to `journal` if the block raises.

    Without it, a run that was started from Python would appear to be running until the calling process exits.
    """
    try:
        yield
    except BaseException as error:
        if history.end_event is None:
            with suppress_and_log(WriteError):
                journal.append([RunEnded("interrupted", mask_secrets(str(error))[:_MAX_ERROR_CHARS])])
        raise
