# @package _global_
# CartPole with its velocities hidden, which no policy without memory can balance.
defaults:
  - override /algo: ppo_recurrent
  - override /env: blind_cartpole
  - _self_

algo:
  total_steps: 300_000
  rollout_steps: 32
  per_rank_sequence_length: 8
  update_epochs: 8
  per_rank_batch_size: 512
  gamma: 0.98
  gae_lambda: 0.9
  normalize_observations: True
  normalize_rewards: True
  lr: 1e-3
  anneal_clip_coef: True
  anneal_lr: True
env:
  num_envs: 16
checkpoint:
  every: 50_000
logger:
  every: 5000
