"""Ask-and-tell adapters for Optuna, Ax and Syne Tune, with their default options and one trial at a time."""

import itertools
import logging
import math
import warnings
from datetime import datetime

import hpo_cli
from hpo_cli.core.seeds import derive_trial_seed

SEARCH_TUNERS = ("optuna-tpe", "optuna-gp", "optuna-nsga", "ax")
OWN_SAMPLER = "optuna-hpo"
"""An Optuna study with `hpo_cli.OptunaSampler`."""
PRUNING_TUNERS = ("optuna-hyperband", "syne-tune")


def _build_params(space, suggest_value):
    """Return the active parameters. For a parameter with `values`, `suggest_value` returns an index into them."""
    params = {}
    for parameter in space.topological_order:
        if space.is_active(parameter, params):
            raw_value = suggest_value(parameter)
            if parameter.values:
                params[parameter.name] = parameter.values[int(raw_value)]
            else:
                params[parameter.name] = parameter.normalize_value(raw_value)
    return params


def _decode_config(space, config):
    return _build_params(space, lambda parameter: config[parameter.name])


def _create_study(tuner, seed, max_steps=None):
    """Create an Optuna study, with a Hyperband pruner if `max_steps` is given."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler_class = optuna.samplers.GPSampler if tuner == "optuna-gp" else optuna.samplers.TPESampler
    if tuner == OWN_SAMPLER:
        sampler_class = hpo_cli.OptunaSampler
    pruner = optuna.pruners.HyperbandPruner(2, max_steps, 3) if max_steps else None
    return optuna.create_study(study_name=str(seed), sampler=sampler_class(seed=seed), pruner=pruner)


def _ask_optuna(study, space):
    """Return a new Optuna trial and its parameters. A list of numbers is declared as ordered."""
    trial = study.ask()

    def suggest_value(parameter):
        if parameter.kind == "category":
            return trial.suggest_categorical(parameter.name, list(range(parameter.level_count)))
        if parameter.kind == "ordered":
            return trial.suggest_int(parameter.name, 0, parameter.level_count - 1)
        suggest = trial.suggest_int if parameter.kind == "int" else trial.suggest_float
        return suggest(parameter.name, parameter.low, parameter.high, log=parameter.log)

    return trial, _build_params(space, suggest_value)


def _generate_optuna_suggestions(tuner, space, seed):
    """Yield each trial's parameters, and receive its loss."""
    study = _create_study(tuner, seed)
    while True:
        trial, params = _ask_optuna(study, space)
        loss = yield params
        study.tell(trial, loss)


def _generate_ax_suggestions(space, seed):
    """Yield each trial's parameters, and receive its loss."""
    import torch
    from ax import ChoiceParameterConfig, Client, RangeParameterConfig

    def declare_parameter(parameter):
        if parameter.values:
            indices = list(range(parameter.level_count))
            return ChoiceParameterConfig(parameter.name, indices, "int", is_ordered=parameter.kind == "ordered")
        scaling = "log" if parameter.log else "linear"
        return RangeParameterConfig(parameter.name, (parameter.low, parameter.high), parameter.kind, scaling=scaling)

    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    client = Client(random_seed=seed % 2**31)
    client.configure_experiment(parameters=[declare_parameter(parameter) for parameter in space.parameters])
    client.configure_optimization(objective="-loss")
    while True:
        ((trial_index, config),) = client.get_next_trials(max_trials=1).items()
        loss = yield _decode_config(space, config)
        if math.isnan(loss):
            client.mark_trial_failed(trial_index)
        else:
            client.complete_trial(trial_index, {"loss": loss})


def run_search(tuner, space, compute_loss, seed, trial_count, compute_cost=lambda params: 0, cost_budget=math.inf):
    """Return the parameters and loss of each trial, until `trial_count` or `cost_budget` is exhausted."""
    warnings.simplefilter("ignore")
    if tuner == "ax":
        suggestions = _generate_ax_suggestions(space, seed)
    else:
        suggestions = _generate_optuna_suggestions(tuner, space, seed)
    results = []
    loss = None
    while len(results) < trial_count and cost_budget > 0:
        params = suggestions.send(loss)
        loss = compute_loss(params, derive_trial_seed(seed, len(results)))
        results.append((params, loss))
        cost_budget -= compute_cost(params)
    return results


def run_multi_objective_search(
    tuner, space, compute_losses, objective_count, seed, trial_count, compute_violation=None
):
    """Return the parameters of each Optuna trial. A trial is feasible if `compute_violation` is at most 0."""
    import optuna
    import torch

    def get_constraints(trial):
        return [trial.user_attrs["violation"]]

    warnings.simplefilter("ignore")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    class_name = {"optuna-tpe": "TPESampler", "optuna-gp": "GPSampler", "optuna-nsga": "NSGAIISampler"}[tuner]
    sampler_class = getattr(optuna.samplers, class_name)
    sampler = sampler_class(seed=seed, constraints_func=get_constraints if compute_violation else None)
    study = optuna.create_study(directions=["minimize"] * objective_count, sampler=sampler)
    configs = []
    for _ in range(trial_count):
        trial, params = _ask_optuna(study, space)
        if compute_violation:
            trial.set_user_attr("violation", compute_violation(params))
        study.tell(trial, compute_losses(params))
        configs.append(params)
    return configs


def _generate_hyperband_trials(space, task, seed):
    """Yield the parameters, steps and final loss of each trial of Optuna's TPE with Hyperband."""
    from optuna.trial import TrialState

    study = _create_study("optuna-tpe", seed, task.max_steps)
    while True:
        trial, params = _ask_optuna(study, space)
        curve = task.curve(params, derive_trial_seed(seed, trial.number))
        for step, loss in enumerate(curve, 1):
            trial.report(loss, step)
            if step < len(curve) and trial.should_prune():
                study.tell(trial, state=TrialState.PRUNED)
                yield params, step, math.nan
                break
        else:
            study.tell(trial, loss)
            yield params, step, loss


def _generate_syne_tune_trials(space, task, seed):
    """Yield the parameters, steps and final loss of each trial of Syne Tune's ASHA with CQR."""
    from syne_tune import config_space
    from syne_tune.backend.trial_status import Trial
    from syne_tune.optimizer.baselines import ASHACQR

    def declare_parameter(parameter):
        if parameter.kind == "ordered":
            return config_space.randint(0, parameter.level_count - 1)
        if parameter.values:
            return config_space.choice(list(range(parameter.level_count)))
        domain_names = {("int", True): "lograndint", ("int", False): "randint", ("float", True): "loguniform"}
        domain_name = domain_names.get((parameter.kind, parameter.log), "uniform")
        return getattr(config_space, domain_name)(parameter.low, parameter.high)

    logging.disable(logging.WARNING)
    domains = {parameter.name: declare_parameter(parameter) for parameter in space.parameters}
    scheduler = ASHACQR(
        domains, metric="loss", time_attr="step", max_t=task.max_steps, do_minimize=True, random_seed=seed % 2**31
    )
    for trial_number in itertools.count():
        trial = Trial(trial_number, scheduler.suggest().config, datetime.now())
        scheduler.on_trial_add(trial)
        params = _decode_config(space, trial.config)
        curve = task.curve(params, derive_trial_seed(seed, trial_number))
        for step, loss in enumerate(curve, 1):
            if math.isnan(loss):
                scheduler.on_trial_error(trial)
                break
            if scheduler.on_trial_result(trial, {"loss": loss, "step": step}) == "STOP" and step < len(curve):
                loss = math.nan
                break
        else:
            scheduler.on_trial_complete(trial, {"loss": loss, "step": step})
        yield params, step, loss


def run_search_with_pruning(tuner, space, task, seed, step_budget):
    """Return the parameters, steps and final loss of each trial. The loss is NaN if it did not complete."""
    warnings.simplefilter("ignore")
    generate_trials = _generate_syne_tune_trials if tuner == "syne-tune" else _generate_hyperband_trials
    trials = generate_trials(space, task, seed)
    results = []
    while sum(steps for _, steps, _ in results) < step_budget:
        results.append(next(trials))
    return results


def run_hyperband_on_fidelity(space, fidelity, task, seed, budget):
    """Return the parameters, cost and full-size loss of each trial of Optuna's TPE with Hyperband.

    A trial is trained anew at a ninth, a third and all of the parameter `fidelity`, until it is pruned. `budget` and
    the costs are in full trainings. The loss is infinite if the trial did not complete.
    """
    import optuna

    warnings.simplefilter("ignore")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(study_name=str(seed), sampler=sampler, pruner=optuna.pruners.HyperbandPruner(1, 9, 3))
    results = []
    while sum(cost for _, cost, _ in results) < budget:
        trial, params = _ask_optuna(study, space)
        cost = 0.0
        for step in (1, 3, 9):
            value = fidelity.normalize_value(fidelity.high * step / 9)
            loss = task.curve(params | {fidelity.name: value}, derive_trial_seed(seed, trial.number))[-1]
            cost += value / fidelity.high
            trial.report(loss, step)
            if math.isnan(loss) or (step < 9 and trial.should_prune()):
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                loss = math.inf
                break
        else:
            study.tell(trial, loss)
        results.append((params, cost, loss))
    return results
