# Needs ManiSkill 3, and a GPU for more than one member. Choose a task with env.id=maniskill/<task>.
id: maniskill/PickCube-v1
vector: True
kwargs:
  obs_mode: state
info_keys: [success]
