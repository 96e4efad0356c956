# @package _global_
# CartPole with a preset small enough for a laptop's CPU, which is not the paper's.
# For the paper's recipe, add algo=dreamer_v3_12m or another size.
defaults:
  - override /algo: dreamer_v3_tiny
  - override /env: cartpole
  - override /buffer: env_independent
  - _self_

algo:
  total_steps: 30_000
env:
  num_envs: 4
buffer:
  size: 200_000
checkpoint:
  every: 5000
