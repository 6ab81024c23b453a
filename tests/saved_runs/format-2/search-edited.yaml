engine: random
trial: {function: "edited.py:objective"}
objective: {metric: loss, goal: minimize}
search_space:
  x: {min: 0.0, max: 1.0}
training: {max_trials: 5}
early_stopping: {min_steps: 1}
resources: {workers: 1}
