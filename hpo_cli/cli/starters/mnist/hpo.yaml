# yaml-language-server: $schema=hpo.schema.json
# Tunes the built-in MNIST trainer on digits that ship with hpo. Run it with: hpo run hpo.yaml
name: mnist
trial:
  trainer: mnist
  args: {data: sample}
search_space:
  lr: {min: 1e-4, max: 1e-1, log: true}
  momentum: {min: 0.5, max: 0.99}
training: {pop_size: 4, max_steps: 300}
