# @package _global_
# Thousands of CartPoles in Gymnasium's batched simulator. A rollout is 65,536 steps.
defaults:
  - override /algo: ppo
  - override /env: cartpole_batched
  - _self_

algo:
  total_steps: 1_000_000
  rollout_steps: 32
  update_epochs: 1
  per_rank_batch_size: 8192
  hidden_sizes: [16]
  normalize_observations: True
  normalize_rewards: True
  lr: 2e-2
  anneal_lr: True
env:
  num_envs: 2048
checkpoint:
  every: 500_000
logger:
  every: 50_000
