# yaml-language-server: $schema=hpo.schema.json
# Tunes a Python function. Run it with: hpo run hpo.yaml
name: function
trial:
  function: train.py:objective
  args: {epochs: 20} # Constants, passed with the searched parameters.
objective: {metric: val_loss, goal: minimize}
search_space:
  lr: {min: 1e-4, max: 1.0, log: true, default: 0.01}
  momentum: {min: 0.0, max: 0.99, default: 0.0}
training: {max_trials: 30}
early_stopping: auto
