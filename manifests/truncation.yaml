# yaml-language-server: $schema=../hpo.schema.json
# PBT on the MNIST sample: the bottom quarter copies the top quarter.
selection_strategy: {strategy: truncation, truncation_fraction: 0.25}
training: {pop_size: 8}
