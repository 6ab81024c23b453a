"""Accounts for the worker time that finished trials do not record themselves."""


class WorkerTimeline:
    """Follows each worker's attempts over all launches of a run. Times are on the run's clock."""

    def __init__(self) -> None:
        self.dispatch_seconds = 0.0
        """The total time for which free workers waited for the runner to choose and prepare their trials."""
        self._discarded_attempt_seconds: list[float] = []
        self._start_time_by_worker: dict[int, float] = {}
        self._release_time_by_worker: dict[int, float] = {}
        self._launch_time = 0.0
        self._worker_count = 0
        self._earlier_worker_seconds = 0.0

    def record_launch(self, worker_count: int, time: float) -> None:
        """Replace all workers by `worker_count` new ones, and discard the attempts that they were running."""
        self._discarded_attempt_seconds = self.list_unfinished_attempt_seconds(time)
        self._earlier_worker_seconds = self.compute_worker_seconds(time)
        self._start_time_by_worker.clear()
        self._release_time_by_worker.clear()
        self._launch_time = time
        self._worker_count = worker_count

    def record_start(self, worker: int, time: float, dispatch_seconds: float) -> bool:
        """Start an attempt on `worker`, and return whether it is the worker's first since the launch."""
        self.record_discard(worker, time)  # The attempts that a time limit cancels have no event.
        idle_seconds = time - self._release_time_by_worker.get(worker, self._launch_time)
        self.dispatch_seconds += min(dispatch_seconds, idle_seconds)
        self._start_time_by_worker[worker] = time
        return worker not in self._release_time_by_worker

    def record_end(self, worker: int, time: float) -> None:
        """End the attempt on `worker` with a result."""
        self._start_time_by_worker.pop(worker, None)
        self._release_time_by_worker[worker] = time

    def record_discard(self, worker: int, time: float) -> None:
        """End the attempt on `worker`, if there is one, without a result."""
        if worker in self._start_time_by_worker:
            self._discarded_attempt_seconds.append(time - self._start_time_by_worker[worker])
            self.record_end(worker, time)

    def list_unfinished_attempt_seconds(self, time: float) -> list[float]:
        """Return the duration of each attempt that was discarded, or is still running at `time`."""
        running_seconds = [time - start_time for start_time in self._start_time_by_worker.values()]
        return self._discarded_attempt_seconds + running_seconds

    def compute_worker_seconds(self, time: float) -> float:
        """Return the sum, over the launches until `time`, of a launch's duration times its number of workers."""
        return self._earlier_worker_seconds + self._worker_count * (time - self._launch_time)
