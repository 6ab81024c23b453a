# yaml-language-server: $schema=../hpo.schema.json
# PBT on all of MNIST, for 99% test accuracy. The files are downloaded once.
trial:
  trainer: mnist
  args: {data: full}
objective: {metric: val_loss, goal: minimize}
search_space:
  lr: {min: 1e-4, max: 5e-2, log: true, initial: {min: 1e-2, max: 4e-2}}
  momentum: {min: 0.85, max: 0.93, mutable: false}
training: {pop_size: 4, max_steps: 4000, evo_steps: 500}
selection_strategy: {strategy: truncation, truncation_fraction: 0.5}
mutation: {method: perturb, factors: [0.4, 1.1]}
