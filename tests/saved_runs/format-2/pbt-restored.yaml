trial: {trainer: "train.py:Trainer"}
objective: {goal: minimize}
search_space:
  lr: {min: 0.01, max: 0.5, log: true}
training: {pop_size: 4, max_steps: 3, evo_steps: 1}
selection_strategy: truncation
resources: {workers: 1}
