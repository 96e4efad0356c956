# @package _global_
# Pendulum with a preset small enough for a laptop's CPU. For the paper's, which only
# begins to learn at step 5,000, add algo=droq and a larger algo.total_steps.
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
