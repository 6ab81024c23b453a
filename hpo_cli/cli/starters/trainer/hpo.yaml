# yaml-language-server: $schema=hpo.schema.json
# Finds a learning-rate schedule with Population Based Training. Run it with: hpo run hpo.yaml
name: trainer
trial: {trainer: train.py:Trainer}
objective: {metric: val_loss, goal: minimize}
search_space:
  lr: {min: 1e-4, max: 0.5, log: true}
training: {pop_size: 8, max_steps: 400}
