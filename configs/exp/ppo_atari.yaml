# @package _global_
# The settings of OpenAI Baselines and CleanRL: no sticky actions, clipped rewards, and an episode
# for each life. Departures: nothing presses FIRE for the agent, and a new life starts a new stack
# of frames without a no-op.
defaults:
  - override /algo: ppo
  - override /env: atari
  - _self_

algo:
  total_steps: 10_000_000 # 40M frames
  rollout_steps: 128
  update_epochs: 4
  per_rank_batch_size: 256
  clip_coef: 0.1
  clip_value: 0.1
  vf_coef: 0.25 # their 0.5, on half the squared error
  ent_coef: 0.01
  hidden_sizes: [] # both heads sit on the image network
  lr: 2.5e-4
  anneal_lr: True
env:
  num_envs: 8
  kwargs:
    repeat_action_probability: 0.0
  wrappers:
    - _target_: gymnasium.wrappers.AtariPreprocessing
    - _target_: gymnasium.wrappers.ClipReward
      min_reward: -1
      max_reward: 1
    - _target_: framework.envs.suites.atari.ReportLostLives
checkpoint:
  every: 250_000
logger:
  every: 10_000
fabric:
  accelerator: auto
  precision: auto
