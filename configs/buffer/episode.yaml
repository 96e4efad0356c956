_target_: sheeprl_buffers.EpisodeBuffer
minimum_episode_length: 1 # short episodes are padded and masked, so none need be dropped
prioritize_ends: False
sampler: null
