defaults:
  - dreamer_v1
  - p2e
  - _self_

_target_: framework.algos.dreamer.Plan2ExploreV1
