# The output of `hpo init -- python lightning_mlp.py`, without its comments.
trial:
  command: python lightning_mlp.py --seed={seed} {args}
objective: {metric: val_loss, goal: minimize}
search_space:
  lr: {min: 5.0e-05, max: 0.02, log: true, default: 0.001}
  weight-decay: {min: 0.00033, max: 0.3, log: true, default: 0.01}
  dropout: {min: 0.0, max: 0.5, default: 0.1}
  hidden-size: {values: [32, 64, 128, 256], default: 64}
training: {max_trials: 64}
early_stopping: auto
