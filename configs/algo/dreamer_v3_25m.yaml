defaults:
  - dreamer_v3
  - _self_

recurrent_size: 3072
hidden_size: 384
classes: 24
cnn_depth: 24
