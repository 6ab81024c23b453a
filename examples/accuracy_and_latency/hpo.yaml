# yaml-language-server: $schema=../../hpo.schema.json
# Finds the Pareto front of accuracy against prediction latency. Needs scikit-learn.
# For the most accurate one under 2 ms, keep the first objective alone, and add `constraints: [latency_ms <= 2]`.
name: accuracy-and-latency
trial:
  function: forest.py:objective
objective:
  - {metric: accuracy, goal: maximize}
  - {metric: latency_ms, goal: minimize}
search_space:
  trees: {type: int, min: 1, max: 300, log: true}
  depth: {type: int, min: 2, max: 20}
  features: {min: 0.05, max: 1.0, log: true}
  kind: {values: [random, extra]}
training: {max_trials: 40}
