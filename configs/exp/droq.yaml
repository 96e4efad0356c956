# @package _global_
# Pendulum with a preset small enough for a laptop's CPU. For the paper's, add algo=droq.
defaults:
  - override /algo: droq_tiny
  - override /env: pendulum
  - _self_

algo:
  total_steps: 4000
checkpoint:
  every: 1000
logger:
  every: 200
