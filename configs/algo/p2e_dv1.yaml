defaults:
  - dreamer_v1
  - parts/p2e@_here_
  - _self_

_target_: framework.algos.dreamer.Plan2ExploreV1
