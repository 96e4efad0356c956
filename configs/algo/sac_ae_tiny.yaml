# Not the paper's settings, which are in sac_ae: networks that learn from small images on one
# CPU core in minutes.
defaults:
  - sac_ae
  - _self_

learning_starts: 500
per_rank_batch_size: 64
gamma: 0.8
initial_alpha: 0.02
tau: 0.01
hidden_sizes: [64, 64]
latent_size: 16
cnn_depth: 8
cnn_layers: 2
