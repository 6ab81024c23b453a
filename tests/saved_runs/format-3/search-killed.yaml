trial: {function: "train.py:objective", args: {block_in: trials/8}}
objective: {metric: loss, goal: minimize, window: 2}
search_space:
  x: {min: 0.0, max: 1.0, default: 0.5}
  kind: {values: [a, b], default: a}
  y: {values: [0.0, 0.1], when: {kind: b}}
training: {max_trials: 10}
early_stopping: {min_steps: 1}
confirm: {top: 1, repeats: 2}
resources: {workers: 1}
