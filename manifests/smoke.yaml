# yaml-language-server: $schema=../hpo.schema.json
# A few seconds of PBT on the MNIST sample, to show that an installation works.
trial:
  trainer: mnist
  args: {train_size: 1000, val_size: 200}
search_space:
  lr: {min: 1e-2, max: 1e-1, log: true}
training: {pop_size: 2, max_steps: 60, evo_steps: 20}
selection_strategy: {strategy: truncation}
