lr: 0.1
weight_decay: 0.001
scale: 2
