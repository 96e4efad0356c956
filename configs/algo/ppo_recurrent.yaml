defaults:
  - ppo
  - _self_

_target_: framework.algos.ppo_recurrent.RecurrentPPO

recurrent_size: 64 # of the GRU that the actor and the critic share
per_rank_sequence_length: 16 # steps that gradients flow back through; per_rank_batch_size is in steps
hidden_sizes: [64]
normalize_rewards: True # or the value loss can drown the actor's in the GRU
