defaults:
  - dreamer_v3
  - _self_

recurrent_size: 2048
hidden_size: 256
classes: 16
cnn_depth: 16
