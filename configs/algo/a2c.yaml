_target_: framework.algos.a2c.A2C

rollout_steps: 5 # for each environment
gamma: 0.99
gae_lambda: 1.0 # the paper's n-step returns
vf_coef: 0.5
ent_coef: 0.01
normalize_advantages: False
normalize_observations: False # vectors, by their running mean and variance
normalize_rewards: False # by the running spread of their discounted sum

encoder: null # {_target_: my_module.Net}: a network of your own; null: the built-in one
hidden_sizes: [64, 64] # of the actor, and of the critic
activation: tanh

lr: 7e-4 # of RMSProp
max_grad_norm: 0.5
anneal_lr: True # fall linearly to 0 at total_steps
