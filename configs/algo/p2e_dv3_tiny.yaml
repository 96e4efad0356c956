# Sized for a CPU. The papers' settings are in p2e_dv3.
defaults:
  - dreamer_v3_tiny
  - p2e
  - _self_

_target_: framework.algos.dreamer.Plan2ExploreV3
ensemble_hidden_sizes: [64]
intrinsic_scale: 100.0
