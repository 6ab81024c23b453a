# The output of `hpo init -- python pytorch_cnn.py`, without its comments.
trial:
  command: python pytorch_cnn.py --seed={seed} {args}
objective: {metric: val_loss, goal: minimize}
search_space:
  lr: {min: 0.0005, max: 0.2, log: true, default: 0.01}
  weight-decay: {min: 3.3e-06, max: 0.003, log: true, default: 0.0001}
  dropout: {min: 0.0, max: 0.5, default: 0.25}
  momentum: {min: 0.5, max: 0.99, log: reverse, default: 0.9}
  batch-size: {values: [32, 64, 128, 256], default: 64}
training: {max_trials: 80}
early_stopping: auto
