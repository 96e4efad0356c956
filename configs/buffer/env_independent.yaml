_target_: sheeprl_buffers.EnvIndependentReplayBuffer
sampler: null
