# Sized for a CPU. The full size is p2e_dv3.
defaults:
  - dreamer_v3_tiny
  - parts/p2e@_here_
  - parts/maze@_here_
  - _self_

_target_: framework.algos.dreamer.Plan2ExploreV3
ent_coef: 0.05
ensemble_hidden_sizes: [64]
intrinsic_scale: 100.0
