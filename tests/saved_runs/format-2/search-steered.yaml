engine: {name: tpe, n_initial: 2}
trial: {function: "train.py:objective", args: {block_in: [trials/2, trials/4]}}
objective: {metric: loss, goal: minimize}
search_space:
  x: {min: 0.0, max: 0.75}
training: {max_trials: 7}
resources: {workers: 1}
