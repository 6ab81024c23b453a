"""Run Optuna or Rustuna on the zero-cost 10-dimensional objective: `search.py optuna-tpe|optuna-gp|rustuna TRIALS`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from workloads import compute_loss

peer = sys.argv[1]
trial_count = int(sys.argv[2])
if peer == "rustuna":
    import rustuna

    study = rustuna.create_study(sampler=rustuna.samplers.TPESampler(seed=0))
else:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    Path("optuna.log").unlink(missing_ok=True)
    if peer == "optuna-gp":
        study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=0))
    else:
        storage = JournalStorage(JournalFileBackend("optuna.log"))
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), storage=storage)
study.optimize(lambda trial: compute_loss({i: trial.suggest_float(f"x{i}", -5, 5) for i in range(10)}), trial_count)
print(study.best_trial.values[0])
