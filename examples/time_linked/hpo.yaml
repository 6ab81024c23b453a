# yaml-language-server: $schema=../../hpo.schema.json
# Greedy selection does poorly on this problem. Compare: hpo run hpo.yaml --set selection_strategy=truncation
name: time-linked
trial: {trainer: time_linked.py:TimeLinked}
objective: {metric: fitness, goal: maximize}
search_space:
  h: {min: 1e-4, max: 1.1, initial: {min: 0.9, max: 1.1}}
training: {pop_size: 22, max_steps: 1000, evo_steps: 20}
selection_strategy: {strategy: multi_frequency, evolution_frequency_ratios: [1, 5]}
