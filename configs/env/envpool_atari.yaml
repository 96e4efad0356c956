# Needs the `envpool` extra. Choose another game with env.id=envpool/<Game>-v5.
# EnvPool's Atari, with the preprocessing of env=atari.
id: envpool/Pong-v5
vector: True
kwargs:
  stack_num: 1 # frame_stack stacks them, so that a replay buffer stores each frame once
  repeat_action_probability: 0.25
  use_fire_reset: False
frame_stack: 4
