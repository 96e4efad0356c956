# @package _global_
# A dot to steer, seen in 16 x 16 pixels, with a preset small enough for a laptop's CPU. For the
# paper's, add algo=sac_ae.
defaults:
  - override /algo: sac_ae_tiny
  - override /env: reach
  - _self_

algo:
  total_steps: 8000
buffer:
  size: 100_000
checkpoint:
  every: 2000
logger:
  every: 200
