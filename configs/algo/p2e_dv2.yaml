defaults:
  - dreamer_v2
  - p2e
  - _self_

_target_: framework.algos.dreamer.Plan2ExploreV2
