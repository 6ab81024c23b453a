# yaml-language-server: $schema=../../hpo.schema.json
# The same script under PBT, through the options that it already has for resuming.
name: spirals-pbt
trial:
  command: python train.py {args} --epochs={steps} --resume={load_dir} --out={save_dir} --seed={seed}
objective: {metric: val_loss, goal: minimize}
search_space:
  lr: {min: 1e-3, max: 1.0, log: true}
  hidden-size: {values: [16, 32, 64], mutable: false}
training: {pop_size: 4, max_steps: 40, evo_steps: 10}
selection_strategy: {strategy: truncation}
