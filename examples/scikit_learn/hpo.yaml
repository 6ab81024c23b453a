# yaml-language-server: $schema=../../hpo.schema.json
# Chooses a model and its hyperparameters together. Needs scikit-learn.
name: digits
trial: {function: digits.py:objective}
objective: {metric: accuracy, goal: maximize}
search_space:
  model: {values: [svm, neighbours, forest], default: svm}
  C: {min: 1e-2, max: 1e3, log: true, default: 1.0, when: {model: svm}}
  kernel: {values: [linear, rbf, poly], default: linear, when: {model: svm}}
  gamma: {min: 1e-5, max: 1e-1, log: true, when: {kernel: rbf}}
  degree: {type: int, min: 2, max: 5, when: {kernel: poly}}
  n_neighbors: {type: int, min: 1, max: 30, log: true, when: {model: neighbours}}
  max_depth: {type: int, min: 2, max: 16, when: {model: forest}}
training: {max_trials: 40}
confirm: {top: 3, repeats: 5}
