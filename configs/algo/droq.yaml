# DroQ as published in 2022: SAC whose regularized critics bear many updates a step.
defaults:
  - sac
  - _self_

replay_ratio: 20.0
learning_starts: 5000
critic_dropout: 0.01
critic_layer_norm: True
actor_every: 20
actor_value: mean
