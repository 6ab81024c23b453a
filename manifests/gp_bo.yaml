# yaml-language-server: $schema=../hpo.schema.json
# Bayesian optimisation with a Gaussian process on the MNIST sample.
engine: gp_bo
