"""The runner's side of `hpo stop` and `hpo add`: converts the files in the request queue to events."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from hpo_cli.core.events import ControlRequest, Event, TrialEnded, TrialSuggested, WarningLogged
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.requests import (
    DuplicateConfigError,
    get_rejection_reason,
    list_search_requests,
    suggest_enqueued_trial,
)
from hpo_cli.running.jobs import sanitize_cost
from hpo_cli.running.signals import StopRequest
from hpo_cli.store.journal import JournalWriter
from hpo_cli.store.request_queue import RequestQueue
from hpo_cli.store.run_dir import Run

_POLL_INTERVAL_SECONDS = 0.2


class ControlRequestHandler:
    """Validates the stop, cancel and add requests that other processes send to a run."""

    def __init__(self, run: Run, journal: JournalWriter) -> None:
        self._manifest = run.manifest
        self._history = run.history
        self._journal = journal
        self._next_poll_time = -math.inf
        self._request_queue = RequestQueue(run.directory)
        self._request_queue.create_directory()

    def poll_events(self, now: float) -> Iterator[Event]:
        """Yield the events for the pending requests, at run time `now`.

        The caller must record each event before it takes the next. A request's file is removed only after its
        events are synced, so each request takes effect exactly once, even if the runner is killed.
        """
        if time.monotonic() < self._next_poll_time:
            return
        self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        yield from self._suggest_enqueued_trials()
        for request in self._request_queue.read_pending_requests():
            if request.name not in self._history.requests:
                yield from self._handle_request(request, now)
                yield from self._suggest_enqueued_trials()
                self._journal.sync()
            self._request_queue.remove_request(request)

    @contextmanager
    def poll_in_background(self, stop_request: StopRequest) -> Iterator[None]:
        """Poll from a thread, and interrupt user code through `stop_request` when a request ends its trial.

        A trial that runs in the runner's process blocks the runner from polling.
        """
        shutdown = threading.Event()

        def poll_until_shutdown() -> None:
            while not shutdown.wait(_POLL_INTERVAL_SECONDS):
                if not stop_request.in_user_code:
                    continue
                if any(map(self._should_interrupt_trial, self._request_queue.read_pending_requests())):
                    self._next_poll_time = -math.inf
                    stop_request.interrupt_user_code()

        thread = threading.Thread(target=poll_until_shutdown, daemon=True)
        thread.start()
        try:
            yield
        finally:
            shutdown.set()
            thread.join()

    def _should_interrupt_trial(self, request: ControlRequest) -> bool:
        """Return whether `request` is new, is valid, and ends a running trial."""
        if request.action == "add" or request.name in self._history.requests:
            return False
        if request.rejection_reason or get_rejection_reason(self._manifest, self._history, request):
            return False
        return request.action == "stop" or self._history.trials[request.trial_number].start_time is not None

    def _handle_request(self, request: ControlRequest, now: float) -> Iterator[Event]:
        reason = request.rejection_reason or get_rejection_reason(self._manifest, self._history, request)
        if reason:
            yield from _reject_request(request, reason)
            return
        if request.action == "cancel":
            yield self._build_cancel_event(self._history.trials[request.trial_number], now)
        yield request

    def _suggest_enqueued_trials(self) -> Iterator[Event]:
        """Yield a suggestion or a rejection for each configuration that `hpo add` has enqueued."""
        for request in list_search_requests(self._manifest, self._history):
            try:
                suggestion = suggest_enqueued_trial(self._manifest, self._history, request.params)
            except DuplicateConfigError as error:
                yield from _reject_request(request, reason=str(error))
            else:
                trial_id = len(self._history.trials_by_id)
                suggestion.request_name = request.name
                yield TrialSuggested(**suggestion.get_suggestion_fields(), trial_id=trial_id)

    def _build_cancel_event(self, trial: Trial, now: float) -> TrialEnded:
        """Return the event that ends `trial` with its latest results."""
        # A partial repeat would bias the mean over the completed repeats.
        values, metrics = self._history.get_latest_results(trial.previous_repeat or trial)
        seconds = 0.0 if trial.start_time is None else round(now - trial.start_time, 6)
        event = TrialEnded(trial.id, now, TrialState.CANCELLED, values, metrics, trial.steps, seconds)
        if cost_metric := self._manifest.training.cost_metric:
            aggregator = self._history.aggregators.get(trial.id)
            cost = aggregator.latest_metrics.get(cost_metric, 0.0) if aggregator else 0.0
            event.cost = sanitize_cost(cost)
        return event


def _reject_request(request: ControlRequest, reason: str) -> Iterator[Event]:
    yield replace(request, rejection_reason=reason)
    if request.action != "stop":  # The sender may have exited without reading the reply.
        yield WarningLogged(f"A request was refused: {reason}.")
