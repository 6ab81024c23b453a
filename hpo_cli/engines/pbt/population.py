"""The base class of synchronous and asynchronous PBT."""

import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain, zip_longest

from hpo_cli.core.budget import StopReason
from hpo_cli.core.history import History
from hpo_cli.core.parameter import Params
from hpo_cli.core.seeds import RandomStream, create_rng, derive_trial_seed
from hpo_cli.core.trial import Trial, TrialState, TrialSuggestion
from hpo_cli.engines.base import Engine
from hpo_cli.engines.pbt.adaptive_mutation import AdaptiveMutation
from hpo_cli.engines.pbt.intervals import ScheduleProgress, get_final_step, get_first_interval_length
from hpo_cli.engines.pbt.mutation import ExploreStrategy, ExploreStrategyFactory, Mutator, sample_initial_population
from hpo_cli.engines.pbt.probes import describe_reverted_mutation, find_reverted_parameter, probe_mutations
from hpo_cli.engines.pbt.selection import ExploitDecision
from hpo_cli.engines.requests import override_params
from hpo_cli.engines.transfer import fit_imported_task_models
from hpo_cli.manifest.built_in import load_builtin_plugin
from hpo_cli.manifest.schema import Manifest

_PROBE_INTERVAL_FRACTION = 0.25
_MAX_CHECKED_CLONES = 8
_ADAPTIVE_MUTATION_WINDOW_TRIALS = 64
_PB2_WINDOW_TRIALS = 4096


class PbtEngine(Engine):
    """Creates the trials of a population, and verifies that cloning and mutation take effect."""

    def __init__(self, manifest: Manifest, history: History) -> None:
        assert manifest.training.pop_size
        super().__init__(manifest, history)
        self._population_size = manifest.training.pop_size
        self._final_step = get_final_step(manifest) or math.inf
        self._mutator = Mutator(manifest)
        # A built-in trainer is known to apply mutations, so it needs no probes.
        self._is_probing_done = load_builtin_plugin(manifest.trial) is not None

    def get_trials_to_resume(self) -> list[Trial]:
        return [trial for trial in self._history.unfinished_trials.values() if trial.role in ("search", "probe")]

    def order_queue(self, queued_trials: Sequence[Trial], new_trials: Sequence[Trial]) -> list[Trial]:
        """Put new probes first, so that a mutation without effect aborts the run early."""
        probes = [trial for trial in new_trials if trial.role == "probe"]
        intervals = [trial for trial in new_trials if trial.role != "probe"]
        return [*probes, *queued_trials, *intervals]

    def _has_steps_left(self, trial: Trial) -> bool:
        return trial.end_step < self._final_step

    def _suggest_initial_population(self) -> list[TrialSuggestion]:
        """Return the trials of generation 0 that are not in the history yet."""
        existing_trials = self._history.trials
        steps = existing_trials[0].max_steps if existing_trials else get_first_interval_length(self._manifest)
        rng = create_rng(self._manifest.seed, RandomStream.DESIGN)
        configs = sample_initial_population(
            self._manifest, self._population_size, rng, self._select_warm_start_configs()
        )
        suggestions = [
            TrialSuggestion(member, params, self._derive_seed(member, 0), steps, member=member, generation=0)
            for member, params in enumerate(configs)
        ]
        return suggestions[len(existing_trials) :]

    def _select_warm_start_configs(self) -> list[Params]:
        """Return the source tasks' best configurations, in round-robin order.

        They fill at most half of the members that have no initial configuration, rounded up.
        """
        space = self._manifest.space
        count = math.ceil(max(0, self._population_size - len(self._manifest.initial_configs)) / 2)
        source_tasks = fit_imported_task_models(self._manifest, self._history)
        points_by_task = [source_task.select_best_points(count) for source_task in source_tasks]
        points = chain.from_iterable(zip_longest(*points_by_task))
        configs = [space.decode_point(point) for point in points if point is not None]
        # Omit derived parameters, which are recomputed.
        return [{name: params[name] for name in params if name in space.axis_by_name} for params in configs[:count]]

    def _derive_seed(self, trial_number: int, generation: int) -> int:
        """Return the seed of trial `trial_number`.

        With `mutation: auto`, a generation shares one seed (common random numbers), so that
        differences between its members are due to their parameters.
        """
        is_shared = self._manifest.mutation.method == "auto"
        seed_index = generation * self._population_size if is_shared else trial_number
        return derive_trial_seed(self._manifest.seed, seed_index)

    def _suggest_interval(
        self,
        trial_number: int,
        member: int,
        decision: ExploitDecision,
        member_trials: Sequence[Trial],
        steps: int,
        get_strategy: ExploreStrategyFactory,
    ) -> TrialSuggestion:
        """Suggest the next `steps` of `member`, with the checkpoint and parameters that `decision` selects.

        `member_trials` has the latest trial of each member. A clone's parameters are mutated.
        """
        parent = member_trials[decision.weights_donor]
        assert parent.generation is not None
        generation = parent.generation + 1
        params = parent.params
        if decision.origin == "clone":
            rng = create_rng(self._manifest.seed, RandomStream.MUTATE, trial_number)
            params = self._mutator.mutate_params(params, rng, get_strategy)
        elif decision.params_donor != decision.weights_donor:
            rng = create_rng(self._manifest.seed, RandomStream.MUTATE, trial_number)
            params = self._mutator.migrate_params(params, member_trials[decision.params_donor].params, rng)

        if decision.origin != "continued" and params == parent.params:
            # With a shared seed, the trial would duplicate its donor's next interval.
            seed = derive_trial_seed(self._manifest.seed, trial_number)
        else:
            seed = self._derive_seed(trial_number, generation)
        return TrialSuggestion(
            trial_number,
            params,
            seed,
            max_steps=steps,
            start_step=parent.end_step,
            parent_id=parent.id,
            member=member,
            generation=generation,
            origin=decision.origin,
        )

    def _assign_enqueued_configs(self, suggestions: Sequence[TrialSuggestion]) -> None:
        """Apply each configuration from `hpo add` to the first compatible clone in `suggestions`, in place.

        A clone is compatible if the result satisfies the parameter constraints and keeps its
        immutable parameters, which its checkpoint depends on.
        """
        manifest = self._manifest
        clones = [suggestion for suggestion in suggestions if suggestion.origin == "clone"]
        immutable_names = [name for name, config in manifest.searched_parameters.items() if not config.mutable]
        for request in self._history.enqueued_configs.values():
            overrides = manifest.normalize_partial_config(request.params)
            for clone in clones:
                params = override_params(manifest, clone.params, overrides)
                params = manifest.space.project_config(params, [*overrides, *immutable_names])
                matches_checkpoint = all(params.get(name) == clone.params.get(name) for name in immutable_names)
                if clone.request_name is None and matches_checkpoint and manifest.space.is_feasible(params):
                    clone.params = params
                    clone.request_name = request.name
                    break

    def _create_strategy_factories(
        self,
        progress: ScheduleProgress,
        subpopulations: Sequence[Sequence[Trial]],
        first_trial_number: int,
        pending_configs: Sequence[Params],
    ) -> list[ExploreStrategyFactory]:
        """Return a factory for each of `subpopulations`, which creates a strategy on first use.

        Strategies use the results of trials before `first_trial_number`. `pending_configs` belong
        to the members that will train concurrently with the clones.
        """
        history = self._history
        space = self._manifest.space

        def get_recent_results(window_size: int) -> list[Trial]:
            trials = history.trials[max(0, first_trial_number - window_size) : first_trial_number]
            return [trial for trial in trials if trial.is_finished and trial.state is not TrialState.CANCELLED]

        @cache
        def get_pb2_strategy() -> ExploreStrategy:
            from hpo_cli.engines.pbt.pb2 import Pb2Mutation

            return Pb2Mutation(space, history, get_recent_results(_PB2_WINDOW_TRIALS), pending_configs)

        @cache
        def get_strategy(subpopulation_index: int, method: str) -> ExploreStrategy:
            if method != "auto":
                # Subpopulations share one instance, so that it diversifies all of their clones.
                return get_pb2_strategy()
            return AdaptiveMutation(
                space,
                progress,
                subpopulations[subpopulation_index],
                get_recent_results(_ADAPTIVE_MUTATION_WINDOW_TRIALS),
                history.objectives.get_feasibility_sort_key,
            )

        return [partial(get_strategy, index) for index in range(len(subpopulations))]

    def _suggest_probes(self) -> list[TrialSuggestion] | StopReason | None:
        """Replay `probe_mutations` against the probe trials in the history.

        Returns:
            The next probes, which is an empty list while some are pending; a `StopReason` if a
            mutation is reverted; or None if no further probes are needed.
        """
        if self._is_probing_done:
            return None
        parent = self._select_probe_parent()
        if parent is None:
            return None
        # A script may evaluate infrequently, so only a trainer runs for less than an interval.
        fraction = _PROBE_INTERVAL_FRACTION if self._manifest.trial.kind == "trainer" else 1
        generator = probe_mutations(self._manifest, parent, math.ceil(fraction * (parent.max_steps or 1)))
        auxiliary_trials = self._history.auxiliary_trials
        probe_count = 0
        try:
            batch = next(generator)
            while True:
                batch = [probe.copy_suggestion(repeat=index) for index, probe in enumerate(batch, probe_count)]
                trials = [auxiliary_trials[probe.key] for probe in batch if probe.key in auxiliary_trials]
                if len(trials) < len(batch) and not probe_count and self._is_past_first_generation:
                    self._is_probing_done = True
                    return None
                if len(trials) < len(batch) or not all(trial.is_finished for trial in trials):
                    return batch[len(trials) :]
                probe_count += len(batch)
                batch = generator.send(trials)
        except StopIteration as stop:
            effects = stop.value

        for name, effect in effects.items():
            if message := describe_reverted_mutation(name, effect):
                return _build_abort_reason(message, self._get_probe_trials())
        self._is_probing_done = True
        return None

    @property
    def _is_past_first_generation(self) -> bool:
        """Whether it is too late to begin probing, since the checkpoints of generation 0 may have been deleted."""
        return len(self._history.trials) > self._population_size

    def _get_probe_trials(self) -> list[Trial]:
        return [trial for trial in self._history.auxiliary_trials.values() if trial.role == "probe"]

    def _select_probe_parent(self) -> Trial | None:
        """Return the median trial of generation 0, since the best one may already have converged."""
        history = self._history
        if probe_trials := self._get_probe_trials():
            return history.trials[probe_trials[0].number]
        if self._is_past_first_generation:
            self._is_probing_done = True
            return None
        completed_trials = [trial for trial in history.trials if trial.state is TrialState.COMPLETED]
        if self._manifest.trial.kind == "command":
            # A sampled value can be recognized in a checkpoint, and a default such as 0.1 cannot.
            initial_count = len(self._manifest.initial_configs)
            completed_trials = [
                trial for trial in completed_trials if trial.number >= initial_count
            ] or completed_trials
        completed_trials.sort(key=lambda trial: trial.loss)
        if completed_trials and self._has_steps_left(completed_trials[0]):
            return completed_trials[(len(completed_trials) - 1) // 2]
        return None

    def _check_reverted_parameters(self, trials: Sequence[Trial]) -> StopReason | None:
        """Return why to abort if a clone among `trials` reports its parent's value of a parameter."""
        history = self._history
        initial_trials = [
            trial for trial in history.trials[: self._population_size] if trial.state is TrialState.COMPLETED
        ]
        clones = [trial for trial in trials if trial.origin == "clone" and trial.state is TrialState.COMPLETED]
        mutable_names = [name for name, config in self._manifest.searched_parameters.items() if config.mutable]
        for clone in clones[:_MAX_CHECKED_CLONES]:
            parent = history.get_parent(clone)
            if parent is None:
                continue
            if name := find_reverted_parameter(mutable_names, initial_trials, clone, parent):
                return _build_abort_reason(str(describe_reverted_mutation(name)), clones)
        return None

    def _check_clone_loading(self, trials: Sequence[Trial]) -> StopReason | None:
        """Return why to abort if mutation appears to make checkpoints unloadable.

        `trials` are finished, and include the run's first clones. The check is skipped in a run that
        has been continued after an abort.
        """
        if self._history.failure_abort_count:
            return None
        clones = [trial for trial in trials if trial.origin == "clone"]
        # One failed command is weak evidence, because the phase in which it failed is not observable.
        min_clone_count = 2 if self._manifest.trial.kind == "command" else 1
        if len(clones) < min_clone_count or any(clone.phase != "load" for clone in clones):
            return None
        other_trials = [trial for trial in trials if trial.origin != "clone"]
        if other_trials and all(trial.phase == "load" for trial in other_trials):
            return None  # Loading also fails without a mutation.
        message = (
            "all of the first clones failed to load a checkpoint; if a parameter changes the model's shape, "
            "give it `mutable: false` and start a new run"
        )
        return StopReason(message, failed=True, rerun_ids=[clone.id for clone in clones])


def _build_abort_reason(message: str, trials: Sequence[Trial]) -> StopReason:
    """Abort with `message`. A continued run reruns `trials`."""
    return StopReason(message, failed=True, rerun_ids=[trial.id for trial in trials])
