# @package _global_
# legged_gym's settings for thousands of simulated robots. A rollout is 98,304 steps.
# Choose the simulator with env=, and give it a GPU with fabric.accelerator=cuda.
defaults:
  - override /algo: ppo
  - override /env: point_mass
  - _self_

algo:
  total_steps: 147_456_000 # 1,500 rollouts
  rollout_steps: 24
  update_epochs: 5
  per_rank_batch_size: 24_576
  clip_value: 0.2
  vf_coef: 1.0
  ent_coef: 0.01
  hidden_sizes: [512, 256, 128]
  activation: elu
  lr: 1e-3
  desired_kl: 0.01
  max_grad_norm: 1.0
env:
  num_envs: 4096
checkpoint:
  every: 5_000_000
logger:
  every: 100_000
