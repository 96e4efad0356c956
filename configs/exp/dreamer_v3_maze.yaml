# @package _global_
# What p2e_dv3_finetuning is measured against: the same maze and settings, from scratch.
defaults:
  - /algo/parts/maze@algo
  - override /algo: dreamer_v3_tiny
  - override /env: maze
  - override /buffer: env_independent
  - _self_

algo:
  total_steps: 13_000 # as many as exploring and fine-tuning have together
  ent_coef: 0.05
buffer:
  size: 200_000
checkpoint:
  every: 2000
