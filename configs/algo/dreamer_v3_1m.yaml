defaults:
  - dreamer_v3
  - _self_

recurrent_size: 512
hidden_size: 64
classes: 4
cnn_depth: 4
