"""Run no-op trials on Ray Tune, and print the time of each: `ray_search.py ADDRESS DIRECTORY TRIALS`.

It joins a running cluster and reuses actors, which is Ray Tune's fastest mode.
"""

import sys
import time

import ray
from ray import tune


def report_timestamp(params):
    return {"loss": params["x"], "time": time.time()}


if __name__ == "__main__":
    address, storage_directory, trial_count = sys.argv[1:]
    ray.init(address=address, log_to_driver=False)
    results = tune.Tuner(
        report_timestamp,
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(num_samples=int(trial_count), reuse_actors=True),
        run_config=tune.RunConfig(storage_path=storage_directory, verbose=0),
    ).fit()
    print(*(result.metrics["time"] for result in results))
