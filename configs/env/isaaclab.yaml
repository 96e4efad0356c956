# Needs Isaac Lab. Choose another task with env.id=isaaclab/<task>.
id: isaaclab/Isaac-Cartpole-v0
vector: True
single_instance: True
obs_keys: [policy] # a `critic` group holds what a real robot could not observe
action_bounds: [-1, 1] # its actions have none; widen these for a task that needs more
