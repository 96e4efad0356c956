defaults:
  - dreamer_v3
  - _self_

recurrent_size: 4096
hidden_size: 512
classes: 32
cnn_depth: 32
