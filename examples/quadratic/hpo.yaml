# yaml-language-server: $schema=../../hpo.schema.json
# No fixed h of (1, 0) or (0, 1) exceeds 0.39, but a schedule reaches the optimum of 1.2.
name: quadratic
trial: {trainer: quadratic.py:Quadratic}
objective: {metric: score, goal: maximize}
search_space:
  h0: {min: 0.0, max: 1.0}
  h1: {min: 0.0, max: 1.0}
training: {pop_size: 2, max_steps: 200, evo_steps: 4}
selection_strategy: {strategy: truncation}
mutation: {method: noise, scale: 0.2}
