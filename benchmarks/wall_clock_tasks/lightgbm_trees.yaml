# The output of `hpo init -- python lightgbm_trees.py`, without its comments.
trial:
  command: python lightgbm_trees.py --seed={seed} {args}
objective: {metric: val_logloss, goal: minimize}
search_space:
  learning-rate: {min: 0.005, max: 1.0, log: true, default: 0.1}
  num-leaves: {type: int, min: 7, max: 124, log: true, default: 31}
  min-data-in-leaf: {type: int, min: 5, max: 80, log: true, default: 20}
  feature-fraction: {min: 0.5, max: 1.0, default: 1.0}
  lambda-l2: {min: 0.033, max: 30.0, log: true, default: 1.0}
training: {max_trials: 80}
early_stopping: auto
