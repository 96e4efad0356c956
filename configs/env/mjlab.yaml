# Needs mjlab. Choose another task with env.id=mjlab/<task>.
id: mjlab/Mjlab-Velocity-Flat-Unitree-Go1
vector: True
single_instance: True
obs_keys: [actor] # the `critic` group holds what a real robot could not observe
action_bounds: [-1, 1] # its actions have none; widen these for a task that needs more
