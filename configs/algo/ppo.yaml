_target_: framework.algos.ppo.PPO

rollout_steps: 2048 # for each environment
update_epochs: 10
per_rank_batch_size: 64
gamma: 0.99
gae_lambda: 0.95
clip_coef: 0.2
clip_value: null # clip the change of each value to this; null: no clipping
vf_coef: 0.5
ent_coef: 0.0
target_kl: null # end an update once the policy has moved this far; null: never
normalize_advantages: True
normalize_observations: False # vectors, by their running mean and variance
normalize_rewards: False # by the running spread of their discounted sum

encoder: null # {_target_: my_module.Net}: a network of your own; null: the built-in one
hidden_sizes: [64, 64] # of the actor, and of the critic
activation: tanh

lr: 3e-4
desired_kl: null # adapt the rate, from lr, to keep the policy's change near this; null: never
max_grad_norm: 0.5
anneal_lr: False # these three fall linearly to 0 at total_steps
anneal_clip_coef: False
anneal_ent_coef: False
