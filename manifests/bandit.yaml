# yaml-language-server: $schema=../hpo.schema.json
# PBT with four members on the MNIST sample: a Gaussian process (PB2) chooses each clone's learning rate from six decades.
objective: {metric: val_loss, goal: minimize}
search_space:
  lr: {min: 1e-6, max: 1.0, log: true}
selection_strategy: {strategy: truncation}
mutation: {method: bandit}
training: {pop_size: 4}
