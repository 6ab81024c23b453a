# The output of `hpo init -- python sb3_ppo.py`, without its comments.
trial:
  command: python sb3_ppo.py --seed={seed} {args}
objective: {metric: rollout/ep_rew_mean, goal: maximize}
search_space:
  learning-rate: {min: 1.5e-05, max: 0.006, log: true, default: 0.0003}
  gae-lambda: {min: 0.75, max: 0.995, log: reverse, default: 0.95}
  gamma: {min: 0.95, max: 0.999, log: reverse, default: 0.99}
  ent-coef: {min: 0.0001, max: 0.01, log: true, default: 0.001}
  clip-range: {min: 0.1, max: 0.4, default: 0.2}
training: {max_trials: 80}
early_stopping: auto
