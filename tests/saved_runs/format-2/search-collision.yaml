engine: random
trial: {function: "train.py:overwrite_file"}
objective: {metric: loss, goal: minimize}
search_space:
  x: {min: 0.0, max: 1.0}
training: {max_trials: 4}
resources: {workers: 2}
