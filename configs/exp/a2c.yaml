# @package _global_
defaults:
  - override /algo: a2c
  - override /env: cartpole
  - _self_

algo:
  total_steps: 500_000
env:
  num_envs: 16
checkpoint:
  every: 100_000
logger:
  every: 5000
