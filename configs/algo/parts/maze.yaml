# For a small Dreamer in the maze, with and without Plan2Explore.
replay_ratio: 0.1
learning_starts: 500
per_rank_sequence_length: 12
horizon: 8
gamma: 0.95
lr: 3e-3
anneal_lr: False
