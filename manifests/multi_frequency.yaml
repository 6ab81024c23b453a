# yaml-language-server: $schema=../hpo.schema.json
# Multi-frequency PBT on the MNIST sample: one half of the population evolves five times as often as the other.
selection_strategy:
  strategy: multi_frequency
  n_subpopulations: 2
  evolution_frequency_ratios: [1, 5]
  n_winners: 2
  n_survivors: 0
  n_open_for_migration: 2
  n_losers: 4
training:
  pop_size: 16
