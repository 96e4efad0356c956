# @package _global_
# What p2e_dv3_finetuning is measured against: the same maze and settings, from scratch.
defaults:
  - override /algo: dreamer_v3_tiny
  - override /env: maze
  - override /buffer: env_independent
  - _self_

algo:
  total_steps: 13_000 # as many as exploring and fine-tuning have together
  replay_ratio: 0.1
  learning_starts: 500
  per_rank_sequence_length: 12
  horizon: 8
  gamma: 0.95
  ent_coef: 0.05
  lr: 3e-3
  anneal_lr: False
buffer:
  size: 200_000
checkpoint:
  every: 2000
