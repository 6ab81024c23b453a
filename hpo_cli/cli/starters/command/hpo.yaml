# yaml-language-server: $schema=hpo.schema.json
# Tunes any program, unmodified. Run it with: hpo run hpo.yaml
name: command
trial:
  command: python train.py {args} # {args} becomes --lr=0.01 --layers=2 --epochs=10
  args: {epochs: 10}
  timeout: 1h
objective: {metric: val_loss, goal: minimize} # Read from printed lines such as "val_loss=0.31".
search_space:
  lr: {min: 1e-5, max: 1e-1, log: true, default: 0.01}
  layers: {type: int, min: 1, max: 6, default: 2}
training: {max_trials: 25}
early_stopping: auto # Prunes unpromising trials.
