defaults:
  - dreamer_v3_12m
  - p2e
  - _self_

_target_: framework.algos.dreamer.Plan2ExploreV3
