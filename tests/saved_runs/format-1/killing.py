import os
import signal

import train


def _kill_the_runner_in(folder):
    if os.environ["HPO_TRIAL_DIR"].endswith(folder) and os.path.exists("kill"):
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pause()


def objective(params):
    for report in train.objective(params):
        yield report
        _kill_the_runner_in(params["kill_in"])


class Trainer(train.Trainer):
    def train(self, params, steps):
        _kill_the_runner_in(params["kill_in"])
        return super().train(params, steps)
