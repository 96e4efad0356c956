# @package _global_
# The paper's settings, after 5,000 random steps. Choose another task with env.id.
defaults:
  - override /algo: sac
  - override /env: mujoco
  - _self_

algo:
  total_steps: 1_000_000
  learning_starts: 5000
fabric:
  accelerator: auto
