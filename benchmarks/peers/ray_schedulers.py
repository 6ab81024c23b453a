"""Run Ray Tune's PBT and PB2 schedulers, with their defaults, on members that train in this process.

No Ray process starts, as Tune's controller and trials are mocked. Still, run it only through tests/isolated.sh.
"""

import logging
import math
import random
import warnings
from contextlib import contextmanager
from unittest.mock import MagicMock, patch

import numpy as np
import psutil
from pbt_trainers import InMemoryWorker
from scipy.spatial.distance import cdist

from hpo_cli.core.seeds import derive_trial_seed

GENERATION_COUNT = 12
MAX_LOSS = 1e3


class FakeTuneTrial:
    """The part of Tune's `Trial` that the schedulers use. `checkpoint` is the trial number of its last interval."""

    status = "PAUSED"
    checkpoint = None
    experiment_tag = "member"

    def __init__(self, member_index):
        self.trial_id = str(member_index)
        self.config = {}
        self.evaluated_params = {}
        self.temporary_state = MagicMock(saving_to=None)
        self.run_metadata = MagicMock()
        self.run_metadata.checkpoint_manager.checkpoint_config.num_to_keep = None

    def __str__(self):
        return self.trial_id

    def is_finished(self):
        return self.status == "ERROR"

    def set_config(self, config):
        self.config = config

    def set_experiment_tag(self, tag):
        pass

    def pop_parent_number(self):
        """Return the trial number to resume from: a donor's that the scheduler assigned, or else this member's."""
        manager = self.run_metadata.checkpoint_manager
        donor_result = vars(manager).get("_latest_checkpoint_result")
        manager._latest_checkpoint_result = None
        checkpoint = donor_result.checkpoint if donor_result else self.checkpoint
        return None if checkpoint is None else int(checkpoint)


def _create_scheduler(name, space):
    """Return the scheduler `name`, and a function that maps a parameter and its config entry to its value."""
    from ray import tune
    from ray.tune.schedulers import PopulationBasedTraining
    from ray.tune.schedulers.pb2 import PB2

    logging.getLogger("ray.tune").setLevel(logging.WARNING)
    options = {
        "time_attr": "training_iteration",
        "perturbation_interval": 1,
        "synch": True,
        "log_config": False,
        "metric": "loss",
        "mode": "min",
    }
    if name == "ray_pb2":  # PB2 supports only linear bounds, so it searches each parameter's unit scale.
        bounds = {parameter.name: [0.0, 1.0] for parameter in space.parameters}
        return PB2(hyperparam_bounds=bounds, **options), lambda parameter, value: parameter.decode(value)

    def declare_domain(parameter):
        if parameter.kind == "int":
            distribution = tune.lograndint if parameter.log else tune.randint
            return distribution(parameter.low, parameter.high + 1)
        distribution = tune.loguniform if parameter.log else tune.uniform
        return distribution(parameter.low, parameter.high)

    domains = {parameter.name: declare_domain(parameter) for parameter in space.parameters}
    scheduler = PopulationBasedTraining(hyperparam_mutations=domains, **options)
    # Tune's perturbation does not clamp to the bounds.
    return scheduler, lambda parameter, value: min(max(value, parameter.low), parameter.high)


@contextmanager
def _disable_input_validation():
    """Bypass scikit-learn's array validation, which takes most of PB2's time. Only rounding can differ."""

    def convert_to_floats(model, x, y=None, **options):
        return np.asarray(x, float) if y is None else (np.asarray(x, float), np.asarray(y, float))

    with (
        patch.multiple("ray.tune.schedulers.pb2_utils", pairwise_distances=cdist, euclidean_distances=cdist),
        patch("sklearn.gaussian_process._gpr.validate_data", convert_to_floats),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def run_scheduler(name, trainer_class, space, seed, pop_size, max_steps):
    """Return the validation and test loss of the last generation's best member."""
    if any(interface.isup for device, interface in psutil.net_if_stats().items() if device != "lo"):
        raise SystemExit("run Ray's schedulers through tests/isolated.sh")
    random.seed(seed)
    np.random.seed(seed)
    scheduler, decode_value = _create_scheduler(name, space)
    worker = InMemoryWorker(trainer_class)
    members = [FakeTuneTrial(index) for index in range(pop_size)]
    controller = MagicMock(search_alg=None, get_trials=lambda: members, get_live_trials=lambda: members)
    for member in members:
        scheduler.on_trial_add(controller, member)

    interval_steps = max_steps // GENERATION_COUNT
    for generation in range(GENERATION_COUNT):
        losses = {}
        scheduler_rng_state = np.random.get_state()  # Training reseeds the global generator.
        for trial_number, member in enumerate(members, generation * pop_size):
            params = {
                parameter.name: decode_value(parameter, member.config[parameter.name]) for parameter in space.parameters
            }
            trial_seed = derive_trial_seed(seed, trial_number)
            loss = worker.train(trial_number, member.pop_parent_number(), params, trial_seed, interval_steps)
            member.checkpoint = str(trial_number)
            # The schedulers would never replace a member whose loss is NaN.
            losses[member] = MAX_LOSS if math.isnan(loss) else min(loss, MAX_LOSS)
        np.random.set_state(scheduler_rng_state)
        if generation + 1 < GENERATION_COUNT:
            for member, loss in losses.items():
                with _disable_input_validation():
                    scheduler.on_trial_result(controller, member, {"training_iteration": generation + 1, "loss": loss})

    assert scheduler._num_perturbations > 0
    best_member = min(members, key=losses.get)
    return losses[best_member], worker.test(int(best_member.checkpoint))
