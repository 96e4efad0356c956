_target_: sheeprl_buffers.SequentialReplayBuffer
sampler: null
