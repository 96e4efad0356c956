# @package _global_
# Pendulum with a preset small enough for a laptop's CPU. For the paper's, add algo=dreamer_v1.
defaults:
  - override /algo: dreamer_v1_tiny
  - override /env: pendulum
  - override /buffer: env_independent
  - _self_

algo:
  total_steps: 14_000
env:
  num_envs: 4
buffer:
  size: 200_000
checkpoint:
  every: 5000
