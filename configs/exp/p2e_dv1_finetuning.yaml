# @package _global_
# The maze of p2e_dv1_exploration, whose goal now pays. It starts from that run's weights and
# buffer, so give checkpoint.init_from, and the same algo.
defaults:
  - override /algo: p2e_dv1_tiny
  - override /env: maze
  - override /buffer: env_independent
  - _self_

algo:
  total_steps: 2000
  explore_until: 1000 # the buffer holds no reward yet, so the explorer has to come by the goal
buffer:
  size: 200_000
checkpoint:
  every: 2000
  init_from: ???
  init_buffer: True
