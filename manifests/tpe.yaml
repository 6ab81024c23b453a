# yaml-language-server: $schema=../hpo.schema.json
# TPE on the MNIST sample. The trainer provides the default objective, search space and budget.
engine: tpe
