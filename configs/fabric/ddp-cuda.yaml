# Two ranks, under the name that SheepRL has for them.
defaults:
  - default
  - _self_

accelerator: cuda
strategy: ddp
devices: 2
