trial: {function: "train.py:evaluate_model", repeats: 2, args: {kill_in: trials/3-1}}
objective: {metric: loss, goal: minimize}
search_space:
  x: {min: 0.0, max: 1.0}
training: {max_trials: 7, max_cost: 1000, cost_metric: latency}
resources: {workers: 1}
