# @package _global_
# A thousand CartPoles in Gymnasium's batched simulator. A rollout is 32,768 steps.
defaults:
  - override /algo: ppo
  - override /env: cartpole_batched
  - _self_

algo:
  total_steps: 2_000_000
  rollout_steps: 32
  update_epochs: 2
  per_rank_batch_size: 8192
  # A member lives through only a few episodes. With a shorter horizon, some seeds never learn
  # that a drifting cart ends one.
  gamma: 0.997
  gae_lambda: 0.99
  hidden_sizes: [32]
  normalize_observations: True
  normalize_rewards: True
  lr: 1e-2
  anneal_lr: True
env:
  num_envs: 1024
checkpoint:
  every: 5_000_000
logger:
  every: 100_000
