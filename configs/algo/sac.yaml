_target_: framework.algos.sac.SAC

replay_ratio: 1.0 # updates a step
learning_starts: 100 # steps of random actions before the first update
per_rank_batch_size: 256
gamma: 0.99
n_step: 1 # rewards summed before bootstrapping
tau: 0.005 # how fast the target critics follow
n_critics: 2
critic_dropout: 0.0
critic_layer_norm: False
actor_every: 1 # updates of the critics for each one of the actor
actor_value: min # what the actor climbs: the critics' min, or their mean
initial_alpha: 1.0 # the temperature, which is then learned
target_entropy: null # null: minus the number of action values

encoder: null # {_target_: my_module.Net}: a network of your own; null: the built-in one
hidden_sizes: [256, 256] # of the actor, and of each critic
activation: relu

lr: 3e-4
