# Short rollouts from many environments, for small tasks. PPO's own settings are in ppo_recurrent.
defaults:
  - ppo_recurrent
  - _self_

rollout_steps: 32
per_rank_sequence_length: 8
update_epochs: 8
per_rank_batch_size: 512
gamma: 0.98
gae_lambda: 0.9
normalize_observations: True
lr: 1e-3
anneal_clip_coef: True
anneal_lr: True
