# @package _global_
# CartPole with its velocities hidden, which no policy without memory can balance. For PPO's
# published settings, add algo=ppo_recurrent.
defaults:
  - override /algo: ppo_recurrent_tiny
  - override /env: blind_cartpole
  - _self_

algo:
  total_steps: 300_000
env:
  num_envs: 16
checkpoint:
  every: 50_000
logger:
  every: 5000
