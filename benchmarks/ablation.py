"""Measure what each mechanism of the search contributes on held-out tasks, by turning it off.

python benchmarks/ablation.py --suite PATH [CHECK ...]

Each row is the increase in regret without the mechanism, paired by task and seed. A mechanism that is not two
standard errors above 0, once the error is small enough to show a gain that matters, is a candidate for deletion.
"""

import importlib
import math
from dataclasses import dataclass, field, replace
from unittest import mock

import training  # Sets the thread count, so it must precede the import of numpy.

# isort: split
import curve_tasks
import live_tasks
import numpy as np
import quality_runs
import quality_tasks
import training_runs as runs

from hpo_cli.models.gp import GpPrior


@dataclass(frozen=True)
class Ablation:
    """Other values for fields of the `CONFIG` of `module_name`, and replacements for its other attributes."""

    module_name: str
    config: dict = field(default_factory=dict)
    attributes: dict = field(default_factory=dict)


def keep_last_loss(losses, interval_count):
    return losses[-1]


def keep_last_losses(losses, rung_losses, is_pruned, best_loss):
    return losses


_ACQUISITION = "engines.samplers.gp_acquisition"
_TPE = "engines.samplers.tpe"
SAMPLER_ABLATIONS = {
    "quadratic prior mean": Ablation(_ACQUISITION, {"quadratic_mean_max_results": 1}),
    "posterior inflation": Ablation(_ACQUISITION, {"std_multiplier": 1.0}),
    "extra noise in high losses": Ablation(_ACQUISITION, attributes={"_LOSS_PRIOR": GpPrior(heteroscedastic_noise=0)}),
    "boundary penalty": Ablation("engines.samplers.boundary_penalty", {"weight": 0.0}),
    "contracted initial design": Ablation("engines.samplers.initial_design", {"width": 1.0}),
}
TPE_ABLATIONS = {"ranking by a GP": Ablation(_TPE, {"gp_guided_trials": 0})}
LONG_TPE_ABLATIONS = {"decay of the bandwidth": Ablation(_TPE, {"decay_exponent_range": (0.0, 0.0)})}
FAILURE_ABLATIONS = {"deflation after failures": Ablation(_ACQUISITION, {"deflation_failure_rates": (1.0, 2.0)})}
PRUNING_ABLATIONS = {
    "lag": Ablation("engines.pruning", {"min_relative_speed": 1.0}),
    "imputation": Ablation("engines.observations", attributes={"impute_final_losses": keep_last_losses}),
}
ASHA_ABLATIONS = {"improvement margin": Ablation(_ACQUISITION, {"improvement_margin": 0.0})}
CROSSING_ABLATIONS = {
    "extrapolation": Ablation("engines.pruning", attributes={"extrapolate_loss": keep_last_loss}),
    "back-off": Ablation("engines.pruning", {"max_consecutive_prunings": math.inf}),
}
TRANSFER_ABLATIONS = {"prior from the source task": Ablation("engines.transfer", {"log_prior_scale": 0.0})}
FIDELITY_ABLATIONS = {"promotion": Ablation("engines.multi_fidelity", {"promotion_count": 0})} | TRANSFER_ABLATIONS
COST_ABLATIONS = {"cost model": Ablation("engines.cost_model", attributes={"_MIN_COST_OBSERVATIONS": math.inf})}


@dataclass(frozen=True)
class AblatedRun:
    """`run_function` with `ablation` applied. It can be sent to a process pool."""

    run_function: object
    ablation: Ablation

    def __call__(self, *args):
        module = importlib.import_module(f"hpo_cli.{self.ablation.module_name}")
        attributes = dict(self.ablation.attributes)
        if self.ablation.config:
            attributes["CONFIG"] = replace(module.CONFIG, **self.ablation.config)
        with mock.patch.multiple(module, **attributes):
            return self.run_function(*args)


def measure_ablations(benchmark, ablations, run_function, tuner, task_names, *args):
    """Print each of `ablations`' paired increase in regret, averaged over the second half of the budget."""

    def compute_late_regrets(function):
        regrets = benchmark.compute_regrets(function, tuner, task_names, *args)
        return regrets[:, :, regrets.shape[2] // 2 :].mean(axis=2)

    reference_regrets = compute_late_regrets(run_function)
    print(f"{'regret with every mechanism':<34} {reference_regrets.mean():.2f}")
    for label, ablation in ablations.items():
        increases = compute_late_regrets(AblatedRun(run_function, ablation)) - reference_regrets
        task_count, seed_count = increases.shape
        standard_error = math.sqrt(np.var(increases, axis=1, ddof=1).sum() / seed_count) / task_count
        verdict = "pays" if increases.mean() > 2 * standard_error else "not shown"
        print(f"{label:<34} {increases.mean():+.2f} ± {standard_error:.2f}  {verdict}", flush=True)


def ablate_sampler(benchmark):
    measure_ablations(benchmark, SAMPLER_ABLATIONS, runs.run_recorded_curves, "auto", training.HELD_OUT_RECORDED_SETS)


def ablate_sampler_on_live_tasks(benchmark):
    task_names = [name for name, task in live_tasks.TASKS.items() if task.is_held_out]
    measure_ablations(benchmark, SAMPLER_ABLATIONS, runs.run_live_task, "auto", task_names, 20)


def ablate_tpe(benchmark):
    task_names = quality_tasks.HELD_OUT_TASK_NAMES
    measure_ablations(benchmark, TPE_ABLATIONS, quality_runs.run_trial_budget, "tpe", task_names, 150)


def ablate_long_tpe(benchmark):
    task_names = [f"bbob-{function_id}-10" for function_id in quality_tasks.BBOB_FUNCTION_IDS]
    measure_ablations(benchmark, LONG_TPE_ABLATIONS, quality_runs.run_trial_budget, "tpe", task_names, 1000)


def ablate_failure_handling(benchmark):
    """Measure the fraction of trials that fail, in place of regret."""
    measure_ablations(benchmark, FAILURE_ABLATIONS, quality_runs.run_with_failures, "gp_bo", ["inside", "edge"], 50)


def ablate_pruning(benchmark):
    task_names = training.HELD_OUT_RECORDED_SETS
    measure_ablations(benchmark, PRUNING_ABLATIONS, runs.run_recorded_curves, "auto+auto", task_names, 0.5)


def ablate_asha(benchmark):
    task_names = [name for name in quality_tasks.HELD_OUT_TASK_NAMES if name.startswith("lcbench")]
    measure_ablations(benchmark, ASHA_ABLATIONS, quality_runs.run_epoch_budget, "auto", task_names, 347)


def ablate_pruning_on_crossing_curves(benchmark):
    """These tasks are not held out."""
    task_names = curve_tasks.CROSSING_TASK_NAMES
    measure_ablations(benchmark, CROSSING_ABLATIONS, runs.run_recorded_curves, "auto+auto", task_names)


def ablate_fidelity(benchmark):
    task_names = training.list_live_curve_tasks(is_held_out=True)
    measure_ablations(benchmark, FIDELITY_ABLATIONS, runs.run_with_fidelity, "auto", task_names, 8)


def ablate_cost_model(benchmark):
    """These tasks are not held out."""
    task_names = training.list_scenario_tasks("clock")
    measure_ablations(benchmark, COST_ABLATIONS, runs.run_time_budget, "auto", task_names)


def ablate_transfer(benchmark):
    task_names = quality_tasks.HELD_OUT_TASK_NAMES
    measure_ablations(benchmark, TRANSFER_ABLATIONS, runs.run_warm_start, "auto", task_names, "warm", 20)


CHECKS = {
    "sampler": ablate_sampler,
    "live": ablate_sampler_on_live_tasks,
    "tpe": ablate_tpe,
    "long_tpe": ablate_long_tpe,
    "failures": ablate_failure_handling,
    "pruning": ablate_pruning,
    "asha": ablate_asha,
    "crossing": ablate_pruning_on_crossing_curves,
    "cost": ablate_cost_model,
    "fidelity": ablate_fidelity,
    "transfer": ablate_transfer,
}

if __name__ == "__main__":
    training.run_checks(__doc__, CHECKS)
