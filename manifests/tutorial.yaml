# yaml-language-server: $schema=../hpo.schema.json
# The recipe of the usual PBT tutorial. It needs the full MNIST files, which are downloaded once.
trial:
  trainer: mnist
  args: {data: full, train_size: 5000, val_size: 640}
training: {pop_size: 4, max_steps: 400, evo_steps: 100}
selection_strategy: {strategy: truncation, truncation_fraction: 0.25}
mutation: {method: perturb, factors: [0.7, 1.5], probability: 0.5}
