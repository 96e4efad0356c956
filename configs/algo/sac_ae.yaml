# SAC+AE as published in 2021, for three stacked frames of 84 x 84.
defaults:
  - sac
  - _self_

_target_: framework.algos.sac_ae.SACAE

learning_starts: 1000
per_rank_batch_size: 128
tau: 0.005 # the paper's 0.01 at every second update
actor_every: 2
initial_alpha: 0.1
hidden_sizes: [1024, 1024]
lr: 1e-3

latent_size: 50 # features for each image
cnn_depth: 32 # channels of every convolution
cnn_layers: 4
encoder_tau: 0.025 # how fast the target's encoder follows: the paper's 0.05 at every second update
autoencoder_lr: 1e-3
latent_penalty: 1e-6 # on half the squared length of the features
decoder_weight_decay: 1e-7
