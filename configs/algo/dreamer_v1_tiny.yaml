# Not the paper's settings, which are in dreamer_v1: a model and a schedule that learn a simple
# task on one CPU core in minutes.
defaults:
  - dreamer_v1
  - _self_

replay_ratio: 0.1
learning_starts: 1000
per_rank_batch_size: 16
per_rank_sequence_length: 12

recurrent_size: 64
hidden_size: 64
latents: 8
cnn_depth: 4

free_nats: 1.0
reward_scale: 0.02
horizon: 10
gamma: 0.97
initial_std: 1.0
loss_scales:
  reconstruction: 10.0 # a few small numbers give little reason to model them precisely
  reward: 100.0

lr: 2e-3
actor_lr: 5e-4
critic_lr: 2e-3
anneal_lr: True
