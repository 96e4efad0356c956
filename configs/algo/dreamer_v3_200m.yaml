defaults:
  - dreamer_v3
  - _self_

recurrent_size: 8192
hidden_size: 1024
classes: 64
cnn_depth: 64
