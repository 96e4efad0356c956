# Not the paper's settings: a model and a schedule that learn a simple task on one CPU core in
# minutes. The paper's are dreamer_v3_1m to dreamer_v3_400m.
defaults:
  - dreamer_v3
  - _self_

replay_ratio: 0.0625
per_rank_sequence_length: 16

recurrent_size: 64
hidden_size: 64
latents: 8
classes: 8
cnn_depth: 4
blocks: 4
bins: 101

# A few small numbers give the paper's losses little reason to model them precisely. For
# images, set both back to 1.
free_nats: 0.3
loss_scales:
  reconstruction: 10.0
# At this learning rate, the paper's bonus lets the policy settle before the values have.
ent_coef: 1e-2
slow_critic_rate: 0.1

lr: 1e-3
warmup_updates: 20
anneal_lr: True
