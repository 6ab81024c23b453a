optimizer:
  lr: 1e-2
  weight_decay: 0.001
out_dir: out
