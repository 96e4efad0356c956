# @package _global_
# CartPole with a preset small enough for a laptop's CPU. For the paper's, add algo=dreamer_v2.
defaults:
  - override /algo: dreamer_v2_tiny
  - override /env: cartpole
  - override /buffer: episode
  - _self_

algo:
  total_steps: 15_000
env:
  num_envs: 4
buffer:
  size: 200_000
  prioritize_ends: True
checkpoint:
  every: 5000
