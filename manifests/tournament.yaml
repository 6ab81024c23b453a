# yaml-language-server: $schema=../hpo.schema.json
# PBT on the MNIST sample: the best member continues unchanged, and every other copies the better of two.
selection_strategy: {strategy: tournament, tournament_size: 2, elitism: true}
training: {pop_size: 8}
