"""Run trials on an existing Ray cluster.

Ray is used only for placement. Each slot is an actor that proxies a `LocalBackend` with one worker,
so timeouts, logs and cleanup use the same code as on one machine. An actor survives its trials'
crashes, so its death means that its node was lost or ran out of memory.
"""

import contextlib
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hpo_cli.backends.base import BackendConfig
from hpo_cli.backends.gpu_requirements import GpuRequirements
from hpo_cli.backends.local import LocalBackend
from hpo_cli.backends.packing.pool import LocalSlotPool, SlotPool
from hpo_cli.backends.packing.readings import SlotReading
from hpo_cli.backends.ray_resources import compute_node_capacity, plan_cluster_slots
from hpo_cli.backends.slots import SlotAllocation
from hpo_cli.core.errors import HpoError, UsageError
from hpo_cli.manifest.schema import ResourcesConfig
from hpo_cli.worker.errors import read_log_tail
from hpo_cli.worker.job import LOG_NAME, Job, JobMessage, JobOutcome

_CONNECT_TIMEOUT_SECONDS = 20
_NODE_CHECK_TIMEOUT_SECONDS = 60
_CLOSE_TIMEOUT_SECONDS = 5
_RELAY_POLL_INTERVAL_SECONDS = 0.1
_MAX_LOST_ATTEMPTS = 3
_READING_INTERVAL_SECONDS = 0.2
_START_HINT = "start one with `ray start --head`, or name one with `--set resources.address=HOST:PORT`"
_TOKEN_HINT = (
    "set RAY_AUTH_MODE=token, and copy ~/.ray/auth_token from the head node, or set RAY_AUTH_TOKEN to its text"
)
_SHARED_PATH_HINT = (
    "the run directory and the trial's code must be at the same paths on every node: put them on a shared disk"
)


class _RelayActor:
    """The actor of one slot. `close` and `exchange_state` may be called concurrently with `relay_call`."""

    def __init__(self, slots: SlotAllocation) -> None:
        config = BackendConfig(ResourcesConfig(), slots)
        self._pool = LocalSlotPool(config) if slots.is_monitored else None
        self._backend = self._pool or LocalBackend(config)
        self._timeout_by_trial_id: dict[int, float] = {}
        self._backend_lock = threading.Lock()
        self._is_closing = False

    def find_missing_paths(self, paths: Sequence[str]) -> list[str]:
        return _find_missing_paths(paths)

    def relay_call(self, method_name: str | None = None, *arguments: Any) -> list[JobMessage]:
        """Call the local backend's `method_name`, if given, and then wait for the job's next messages."""
        with self._backend_lock:
            if method_name and not self._is_closing:
                getattr(self._backend, method_name)(*arguments)
            while not self._is_closing:
                if self._pool:
                    for trial_id, timeout in self._timeout_by_trial_id.items():
                        self._pool.set_timeout(trial_id, timeout)
                if messages := self._backend.poll(_RELAY_POLL_INTERVAL_SECONDS):
                    return messages
        return []

    def exchange_state(self, timeout_by_trial_id: dict[int, float]) -> SlotReading:
        """Take the running job's new timeout, if it has one, and return the slot's latest reading."""
        assert self._pool
        self._timeout_by_trial_id = timeout_by_trial_id
        reading = self._pool.get_readings()[0]
        return replace(reading, label=f"{reading.host.name} {reading.label}")

    def release_idle_memory(self) -> None:
        assert self._pool
        with self._backend_lock:
            self._pool.release_idle_memory([0])

    def close(self) -> None:
        self._is_closing = True
        with self._backend_lock:
            self._backend.close()


@dataclass(eq=False)
class _Slot:
    """An actor handle and the state of its current job."""

    index: int
    actor: Any
    job: Job | None = None
    start_time: float = 0.0
    step: int = 0
    timeout: float | None = None
    """The job's timeout, once it has been extended for sharing a GPU."""
    reading: SlotReading | None = None
    reading_future: Any = None


class RayBackend(SlotPool):
    """One relay actor for each slot. An actor that dies is replaced."""

    @staticmethod
    def plan_slots(
        resources: ResourcesConfig, max_auto_workers: int, max_workers: int, requirements: GpuRequirements
    ) -> SlotAllocation:
        """Connect to the cluster, and derive the worker count from its capacity."""
        if not ray.is_initialized():
            _connect_to_cluster(resources.address or os.environ.get("RAY_ADDRESS") or "auto")
        worker_limit = max_auto_workers if resources.workers == "auto" else min(resources.workers, max_workers)
        return plan_cluster_slots(_list_live_nodes(), resources, worker_limit, requirements)

    def __init__(self, config: BackendConfig) -> None:
        cpus = config.resources.cpus_per_trial or 1
        gpus = config.slots.gpus_per_slot
        self._shared_paths = config.shared_paths
        # Ray restricts an actor to the GPUs that it requested, but hides none if it requested 0.
        actor_gpus = ("",) if config.resources.gpus_per_trial == 0 else None
        self._actor_allocation = SlotAllocation(
            1, config.slots.thread_count, actor_gpus, is_monitored=config.slots.is_monitored
        )
        self._check_nodes([node for node in _list_live_nodes() if compute_node_capacity(node, cpus, gpus)])
        actor_options: Any = {
            "num_cpus": cpus,
            "num_gpus": gpus,
            "max_concurrency": 3,
            # Ray must not retry, because the journal has to record every attempt.
            "max_restarts": 0,
            "max_task_retries": 0,
        }
        self._actor_class = ray.remote(**actor_options)(_RelayActor)
        self._slot_by_future: dict[Any, _Slot] = {}
        self._slot_by_trial_id: dict[int, _Slot] = {}
        self._free_slots: list[_Slot] = []
        self._slot_by_index: dict[int, _Slot] = {}
        self._last_reading_time = 0.0
        self._lost_attempt_counts = Counter[int]()
        for index in range(config.slots.worker_count):
            self._start_actor(index)

    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def submit(self, job: Job) -> int:
        slot_index = self._free_slots[-1].index
        self.submit_to_slot(job, slot_index)
        return slot_index

    def get_free_slots(self) -> Collection[int]:
        return {slot.index for slot in self._free_slots}

    def submit_to_slot(self, job: Job, slot: int) -> None:
        state = self._slot_by_index[slot]
        self._free_slots.remove(state)
        self._slot_by_trial_id[job.trial_id] = state
        state.job = job
        state.start_time = time.monotonic()
        state.step = 0
        state.timeout = None
        self._call_relay(state, "submit", job)

    def get_readings(self) -> Mapping[int, SlotReading]:
        if time.monotonic() > self._last_reading_time + _READING_INTERVAL_SECONDS:
            self._last_reading_time = time.monotonic()
            for slot in [*self._free_slots, *self._slot_by_trial_id.values()]:
                _refresh_reading(slot)
        return {index: slot.reading for index, slot in self._slot_by_index.items() if slot.reading}

    def set_timeout(self, trial_id: int, timeout: float) -> None:
        if slot := self._slot_by_trial_id.get(trial_id):
            slot.timeout = timeout

    def release_idle_memory(self, slots: Collection[int]) -> None:
        if futures := [slot.actor.release_idle_memory.remote() for slot in self._free_slots if slot.index in slots]:
            ray.wait(futures, num_returns=len(futures), timeout=_CLOSE_TIMEOUT_SECONDS)

    def send_decision(self, trial_id: int, should_continue: bool) -> None:
        if slot := self._slot_by_trial_id.get(trial_id):
            self._call_relay(slot, "send_decision", trial_id, should_continue)

    def poll(self, timeout: float) -> list[JobMessage]:
        futures = list(self._slot_by_future)
        if not futures:  # Every slot is idle, and the caller is waiting for their readings.
            time.sleep(timeout)
            return []
        ready_futures, _ = ray.wait(futures, timeout=timeout)
        if ready_futures:  # Collect any others that are ready too.
            ready_futures, _ = ray.wait(futures, num_returns=len(futures), timeout=0)
        messages = []
        for future in ready_futures:
            messages += self._receive_messages(future, self._slot_by_future.pop(future))
        return messages

    def cancel(self, *trial_ids: int) -> None:
        slots = []
        for trial_id in trial_ids:
            if trial_id in self._slot_by_trial_id:
                slots.append(self._slot_by_trial_id.pop(trial_id))
        self._slot_by_future = {future: slot for future, slot in self._slot_by_future.items() if slot not in slots}
        _terminate_actors(slots)
        for slot in slots:
            self._start_actor(slot.index)

    def close(self) -> None:
        for slot in self._slot_by_future.values():
            if not slot.job:  # The actor has not been scheduled on a node yet.
                ray.kill(slot.actor)
        _terminate_actors([*self._free_slots, *self._slot_by_trial_id.values()])

    def _start_actor(self, slot_index: int) -> None:
        """Create the actor for `slot_index`.

        The slot becomes free only when the actor replies, so no trial waits for a missing node.
        """
        slot = _Slot(slot_index, self._actor_class.remote(self._actor_allocation))
        self._slot_by_index[slot_index] = slot
        self._slot_by_future[slot.actor.find_missing_paths.remote(self._shared_paths)] = slot

    def _call_relay(self, slot: _Slot, *arguments: Any) -> None:
        self._slot_by_future[slot.actor.relay_call.remote(*arguments)] = slot

    def _receive_messages(self, future: Any, slot: _Slot) -> list[JobMessage]:
        """Handle the completed `future` of `slot`, and return the job's messages."""
        try:
            reply = ray.get(future)
        except exceptions.RayError as error:
            ray.kill(slot.actor)
            if isinstance(error, exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
                raise HpoError(f"a Ray node could not run a worker; is this hpo installed there?\n{error}") from None
            self._start_actor(slot.index)
            return [self._handle_actor_death(slot, error)] if slot.job else []
        if slot.job is None:  # A new actor replied with its missing paths.
            self._free_slots.append(slot)
            if reply:
                raise HpoError(f"a Ray node cannot see {reply[0]}; {_SHARED_PATH_HINT}")
            return []
        last_message = reply[-1]
        if isinstance(last_message, JobOutcome):
            del self._slot_by_trial_id[last_message.trial_id]
            slot.job = None
            self._free_slots.append(slot)
        else:
            if last_message.reports:
                slot.step = last_message.reports[-1].rows[-1][0]
            if not last_message.awaits_decision:
                self._call_relay(slot)
        return list(reply)

    def _handle_actor_death(self, slot: _Slot, error: exceptions.RayError) -> JobOutcome:
        """Return the outcome of the job in `slot`: `lost` if it should be retried, and otherwise `failed`."""
        assert slot.job
        trial_id = slot.job.trial_id
        log_path = os.path.join(slot.job.directory, LOG_NAME)
        del self._slot_by_trial_id[trial_id]
        has_started = os.path.exists(log_path)
        if not has_started or getattr(error, "preempted", False):
            return JobOutcome(trial_id, "lost")
        self._lost_attempt_counts[trial_id] += 1
        lost_count = self._lost_attempt_counts[trial_id]
        if isinstance(error, exceptions.OutOfMemoryError):
            reason = "out of memory: Ray ended it, as its node's memory was nearly full"
        elif lost_count >= _MAX_LOST_ATTEMPTS:
            reason = f"its Ray worker or node was lost {lost_count} times while it ran"
        else:
            return JobOutcome(trial_id, "lost")
        return JobOutcome(
            trial_id,
            "failed",
            steps=slot.step,
            seconds=time.monotonic() - slot.start_time,
            error=reason,
            detail=read_log_tail(log_path),
            phase="run",
        )

    def _check_nodes(self, nodes: list[dict[str, Any]]) -> None:
        """Raise UsageError if one of `nodes` cannot import hpo or lacks a shared path."""
        check_task = ray.remote(num_cpus=0, max_retries=0)(_find_missing_paths)
        futures = []
        for node in nodes:
            strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            futures.append(check_task.options(scheduling_strategy=strategy).remote(self._shared_paths))
        for node, future in zip(nodes, futures, strict=True):
            hostname = node["NodeManagerHostname"]
            try:
                missing_paths = ray.get(future, timeout=_NODE_CHECK_TIMEOUT_SECONDS)
            except exceptions.RayTaskError as error:
                raise UsageError(
                    f"Ray node {hostname} cannot run hpo; install hpo-cli on every node\n{error}"
                ) from None
            except exceptions.RayError:
                continue  # The node is lost or slow. An actor that starts there repeats the check.
            if missing_paths:
                raise UsageError(f"Ray node {hostname} cannot see {missing_paths[0]}; {_SHARED_PATH_HINT}")


def _refresh_reading(slot: _Slot) -> None:
    """Collect the reading that was requested from the actor of `slot`, if it has arrived, and request the next."""
    if slot.reading_future:
        ready_futures, _ = ray.wait([slot.reading_future], timeout=0)
        if not ready_futures:
            return
        with contextlib.suppress(exceptions.RayError):  # The slot's next job detects that its actor has died.
            slot.reading = ray.get(slot.reading_future)
    timeouts = {slot.job.trial_id: slot.timeout} if slot.job and slot.timeout else {}
    slot.reading_future = slot.actor.exchange_state.remote(timeouts)


def _connect_to_cluster(address: str) -> None:
    """Connect to the cluster at `address` within a timeout. This never starts a cluster."""
    if address == "local":  # This address would make Ray start one.
        raise UsageError(f"resources.address: hpo only joins a cluster; {_START_HINT}")
    errors: list[Exception] = []

    def initialize_ray() -> None:
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            errors.append(error)

    # A thread provides the timeout, as Ray retries an unreachable address for many minutes.
    thread = threading.Thread(target=initialize_ray, daemon=True)
    thread.start()
    thread.join(_CONNECT_TIMEOUT_SECONDS)
    if errors and isinstance(errors[0], exceptions.AuthenticationError):
        raise UsageError(f"cannot join the Ray cluster without its token; {_TOKEN_HINT}\nRay says: {errors[0]}")
    if errors:
        raise UsageError(f"cannot join a Ray cluster ({str(errors[0]).splitlines()[0]}); {_START_HINT}")
    if thread.is_alive():  # Some versions of Ray also keep retrying an invalid token.
        raise UsageError(
            f"no Ray cluster let hpo join in {_CONNECT_TIMEOUT_SECONDS} s; {_START_HINT}. "
            f"If one is running, {_TOKEN_HINT}"
        )


def _list_live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _find_missing_paths(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]


def _terminate_actors(slots: Sequence[_Slot]) -> None:
    """Let the actor of each of `slots` terminate its processes, and then kill it.

    If an actor does not respond in time, its watchdog terminates those processes.
    """
    futures = [slot.actor.close.remote() for slot in slots]
    if futures:
        ray.wait(futures, num_returns=len(futures), timeout=_CLOSE_TIMEOUT_SECONDS)
    for slot in slots:
        ray.kill(slot.actor)
