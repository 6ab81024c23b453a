trial: {trainer: "train.py:Trainer", args: {block_in: trials/9}}
objective: {goal: minimize}
search_space:
  lr: {min: 0.01, max: 0.5, log: true}
training: {pop_size: 6, max_steps: 3, evo_steps: 1}
selection_strategy: {strategy: multi_frequency, evolution_frequency_ratios: [1, 2]}
resources: {workers: 1}
