trial: {function: "train.py:evaluate_model", args: {kill_in: trials/7}}
objective:
  - {metric: loss, goal: minimize}
  - {metric: size, goal: minimize}
constraints: [latency < 1.2]
search_space:
  x: {min: 0.0, max: 1.0}
training: {max_trials: 10}
resources: {workers: 1}
