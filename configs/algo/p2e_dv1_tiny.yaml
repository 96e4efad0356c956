# Sized for a CPU. The papers' settings are in p2e_dv1.
defaults:
  - dreamer_v1_tiny
  - parts/p2e@_here_
  - _self_

_target_: framework.algos.dreamer.Plan2ExploreV1
replay_ratio: 0.1
learning_starts: 500
per_rank_sequence_length: 12
horizon: 8
gamma: 0.95
lr: 3e-3
anneal_lr: False
reward_scale: 0.05
epsilon: 0.4
ensemble_hidden_sizes: [64]
intrinsic_scale: 20.0
