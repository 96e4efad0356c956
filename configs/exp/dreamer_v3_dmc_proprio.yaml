# @package _global_
# The settings of DreamerV3's 2025 code. That trains a tenth past the benchmark's budget, and we
# stop at it. The buffer holds the whole run, as its larger one does.
# The published curves are older: algo=dreamer_v3_12m algo.replay_ratio=0.5 env.action_repeat=2.
defaults:
  - override /algo: dreamer_v3_1m
  - override /env: dmc
  - override /buffer: env_independent
  - _self_

algo:
  total_steps: 1_000_000
  replay_ratio: 1.0 # a train ratio of 1024
  compile: auto
env:
  num_envs: 16
buffer:
  size: 1_100_000
fabric:
  accelerator: auto
  precision: auto
