# The output of `hpo init -- python transformers_finetune.py`, without its comments.
trial:
  command: python transformers_finetune.py --seed={seed} {args}
objective: {metric: eval_loss, goal: minimize}
search_space:
  learning-rate: {min: 1.0e-05, max: 0.004, log: true, default: 0.0002}
  weight-decay: {min: 0.00033, max: 0.3, log: true, default: 0.01}
  dropout: {min: 0.0, max: 0.5, default: 0.1}
  batch-size: {values: [8, 16, 32, 64], default: 16}
training: {max_trials: 64}
early_stopping: auto
