# Needs the `atari` extra. Choose another game with env.id=ALE/<Game>-v5.
# ALE's own vector environment, with the preprocessing of env=atari.
id: ALE/Pong-v5
vector: True
kwargs:
  stack_num: 1 # frame_stack stacks them, so that a replay buffer stores each frame once
  reward_clipping: False # so that returns are scores; clip with a wrapper
  use_fire_reset: False
frame_stack: 4
