# @package _global_
# With the paper's rollouts of 5 steps, a run that has solved CartPole can lose it again.
defaults:
  - override /algo: a2c
  - override /env: cartpole
  - _self_

algo:
  total_steps: 500_000
  rollout_steps: 32
  gae_lambda: 0.95
  ent_coef: 0.0
  normalize_observations: True
  normalize_rewards: True
  lr: 1e-3
env:
  num_envs: 8
checkpoint:
  every: 100_000
logger:
  every: 5000
