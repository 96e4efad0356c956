_target_: sheeprl_buffers.ReplayBuffer
sampler:
  _target_: sheeprl_buffers.Prioritized
  alpha: 0.6 # rows are drawn in proportion to priority ** alpha
  beta: 0.4 # how fully the loss weights undo that, at first
  final_beta: 1.0
  anneal_samples: null # the updates after which beta is final; null: all of the run's
