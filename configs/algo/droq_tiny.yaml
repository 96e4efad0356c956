# Not the paper's settings, which are in droq: networks that one CPU core can update this often.
defaults:
  - droq
  - _self_

replay_ratio: 10.0
learning_starts: 200
per_rank_batch_size: 64
actor_every: 10
hidden_sizes: [64, 64]
lr: 1e-3
