_target_: sheeprl_buffers.ReplayBuffer
sampler: null
