# Needs the `atari` extra. Choose another game with env.id=ale_py:ALE/<Game>-v5.
id: ale_py:ALE/Pong-v5
kwargs:
  frameskip: 1 # the wrapper skips, so that it can merge the last two frames
wrappers:
  - _target_: gymnasium.wrappers.AtariPreprocessing
frame_stack: 4
