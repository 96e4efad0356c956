# Sized for a CPU. The papers' settings are in p2e_dv1.
defaults:
  - dreamer_v1_tiny
  - p2e
  - _self_

_target_: framework.algos.dreamer.Plan2ExploreV1
ensemble_hidden_sizes: [64]
intrinsic_scale: 100.0
