engine: sobol
trial: {command: "python folds.py {args}"}
objective: {metric: loss, goal: minimize, step_metric: step}
search_space:
  x: {min: 0.0, max: 1.0}
training: {max_trials: 2}
resources: {workers: 1}
