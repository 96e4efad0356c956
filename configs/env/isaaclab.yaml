# Needs Isaac Lab. Choose another task with env.id=isaaclab/<task>.
id: isaaclab/Isaac-Cartpole-v0
vector: True
single_instance: True
obs_keys: [policy] # a `critic` group is no real robot's to see; use it with env.critic_keys=[critic]
action_bounds: [-1, 1] # its actions have none; widen these for a task that needs more
