trial: {function: "train.py:objective"}
objective: {metric: loss, goal: minimize}
search_space:
  x: {min: 0.0, max: 0.7, default: 0.5}
  epochs: {type: int, min: 1, max: 4, fidelity: true}
training: {max_trials: 4}
resources: {workers: 1}
