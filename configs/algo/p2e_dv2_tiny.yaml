# Sized for a CPU. The papers' settings are in p2e_dv2.
defaults:
  - dreamer_v2_tiny
  - p2e
  - _self_

_target_: framework.algos.dreamer.Plan2ExploreV2
ensemble_hidden_sizes: [64]
intrinsic_scale: 100.0
