# Gymnasium's CartPole in NumPy, which steps all env.num_envs members in one call.
id: CartPole-v1
vector: True
