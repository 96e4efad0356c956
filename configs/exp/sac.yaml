# @package _global_
defaults:
  - override /algo: sac
  - override /env: pendulum
  - _self_

algo:
  total_steps: 20_000
  lr: 1e-3
checkpoint:
  every: 5000
