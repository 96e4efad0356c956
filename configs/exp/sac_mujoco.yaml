# @package _global_
# Needs the `mujoco` extra. Choose another task with env.id.
defaults:
  - override /algo: sac
  - _self_

algo:
  total_steps: 1_000_000
  learning_starts: 5000
env:
  id: HalfCheetah-v5
