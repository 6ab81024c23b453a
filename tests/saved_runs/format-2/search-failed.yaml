engine: random
trial: {function: "train.py:require_data", retries: 1}
objective: {metric: loss, goal: minimize}
search_space:
  x: {min: 0.0, max: 1.0}
training: {max_trials: 3}
resources: {workers: 1}
