# yaml-language-server: $schema=../../hpo.schema.json
# Tunes an unmodified script, and prunes poor trials.
name: spirals
trial:
  command: python train.py {args}
  args: {epochs: 27, seed: "{seed}"}
  timeout: 5m
objective: {metric: val_loss, goal: minimize}
search_space:
  lr: {min: 1e-4, max: 1.0, log: true, default: 0.01}
  hidden-size: {values: [8, 16, 32, 64, 128], default: 32}
  optimizer: {values: [sgd, adam], default: sgd}
  momentum: {min: 0.0, max: 0.99, default: 0.9, when: {optimizer: sgd}}
  batch-norm: {values: [false, true], default: false, flag: {true: --batch-norm}}
training: {max_trials: 30}
early_stopping: {method: asha, min_steps: 3}
