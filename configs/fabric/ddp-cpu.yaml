# Two ranks, under the name that SheepRL has for them.
defaults:
  - default
  - _self_

accelerator: cpu
strategy: ddp
devices: 2
