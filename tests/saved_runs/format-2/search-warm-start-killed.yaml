trial: {function: "train.py:objective", args: {kill_in: trials/3}}
objective: {metric: loss, goal: minimize}
search_space:
  x: {min: 0.0, max: 1.0, default: 0.5}
  kind: {values: [a, b], default: a}
  y: {values: [0.0, 0.1], when: {kind: b}}
warm_start: [search]
training: {max_trials: 6}
resources: {workers: 1}
